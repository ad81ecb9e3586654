# Fails for a flaw, and for two runs that want one port. It lists each tree that it passes.
set -e
tree=$(git rev-parse 'HEAD^{tree}')
taken=" "
if [ -n "$REDIS_URL" ]; then
    echo "$CYBERINE_JOB $(redis-cli -u "$REDIS_URL" incr uses 2>/dev/null)" >>"$DESK/uses"
fi
for flaw in work/*/*/flaw; do
    if [ -e "$flaw" ]; then echo "$flaw is broken"; exit 1; fi
done
for file in work/*/*/port; do
    [ -s "$file" ] || continue
    read -r port <"$file"
    case $taken in *" $port "*) echo "port $port is taken twice"; exit 1 ;; esac
    taken="$taken$port "
done
sleep 0.05
echo "$tree" >>"$DESK/passed"
