#!/bin/sh
# One night's work in the current folder, which holds shapes.yaml: tune, check and publish, report.
# Arguments, such as --devices 0,1 or --ray HOST:PORT, go to both tune and check.
# Exit code: 0 all is well, 3 a winner regressed, 4 one could not be checked, anything else a step failed.

status=0

# A tune that fails or is cut short has still saved its winners, so the night goes on.
ascmm tune --shapes shapes.yaml --trials "${TRIALS:-128}" --time-budget "${TIME_BUDGET:-5h}" "$@" || status=$?

# Only the winners that give the right output tonight reach winners.db. --reopen has the next tune redo the others.
ascmm check --reopen --snapshot winners.db "$@"
checked=$?
[ "$status" -eq 0 ] && status=$checked

ascmm report --html report.html || status=$?
exit "$status"
