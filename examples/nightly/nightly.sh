#!/bin/sh
# One night's work in the current folder, which holds shapes.yaml: tune, check, export, report.
# Arguments, such as --devices 0,1 or --ray HOST:PORT, go to both tune and check.
# Exit code: 0 all is well, 3 a winner regressed, anything else a step failed.

status=0

# A tune that fails or is cut short has still saved its winners, so the night goes on.
ascmm tune --shapes shapes.yaml --trials "${TRIALS:-128}" --time-budget "${TIME_BUDGET:-5h}" "$@" || status=$?

# --reopen withdraws a wrong winner before it is published. Nothing is published unchecked.
ascmm check --reopen "$@"
checked=$?
if [ "$checked" -eq 0 ] || [ "$checked" -eq 3 ]; then
    ascmm export winners.db || status=$?
fi
[ "$status" -eq 0 ] && status=$checked

ascmm report --html report.html || status=$?
exit "$status"
