"""A model of CANN's Matmul API. Importing `calls` registers the API's operations with the lowering."""

from ascmm.simulator.matmul_api import calls
