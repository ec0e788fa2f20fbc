"""`ascmm run`: an unchanged PyAsc script, with the embedded simulator as its chip."""
