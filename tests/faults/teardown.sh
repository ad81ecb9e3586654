# Lasts long enough to be hit, and then lists its job.
sleep 0.03
echo "$CYBERINE_JOB" >>"$DESK/torn-down"
