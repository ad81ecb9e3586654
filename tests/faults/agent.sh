# An agent in every role. Each call signs its edits and its answer with a token, and tells the
# ledger what it has done only after doing it.
set -e
engine=$1 number=${CYBERINE_RUN#r}
cat >/dev/null
token=$(mktemp -u call-XXXXXXXXXX)
start=$(git rev-parse HEAD) turn=$CYBERINE_TURN

log() {
    echo "$1 $token $CYBERINE_RUN $CYBERINE_ROLE $engine:$CYBERINE_CHUNK:$start:$turn" >>"$DESK/ledger"
}

# After a conflict, a prompt also quotes the commits of other runs, with their hints.
hints() {
    grep -o "hint-$CYBERINE_RUN-[12]" "$@" | sort -u
}

# In every fifth run the agents wait to be told more, and then the reviewer does.
await_hint() {
    if [ $((number % 5)) = 0 ] && ! grep -q "hint-$CYBERINE_RUN-$1" "$CYBERINE_PROMPT_FILE"; then
        log "awaits-$1"
        sleep 600
    fi
}

note_hints() {
    mkdir -p "$1"
    hints "$CYBERINE_PROMPT_FILE" >"$1/hints"
    sed -n '/^# A further instruction/,$p' "$CYBERINE_PROMPT_FILE" | hints | sed 's/^/a turn for /'
}

lacks_a_hint() {
    [ "$(hints "$CYBERINE_PROMPT_FILE")" != "$(hints -rhs "work/$CYBERINE_RUN")" ]
}

edit() {
    directory=work/$CYBERINE_RUN/${CYBERINE_CHUNK:-whole}
    mkdir -p "$directory"
    if [ "${CYBERINE_CHUNK:-x}" = x ]; then
        # Runs 3 and 4 of every five want the same port, so each passes the check only alone.
        echo $((number % 5 == 4 ? number - 1 : number)) >"$directory/port"
    fi
    rm -f "$directory/flaw"
    # In every fourth run all first turns are flawed, so that one must be repaired.
    if [ "$turn" = 1 ] && { [ "$engine" = careless ] || [ $((number % 4)) = 0 ]; }; then
        echo BROKEN >"$directory/flaw"
    fi
    common=common/$((number % 2)).txt
    if [ -z "$CYBERINE_CHUNK" ] && [ "$turn" = 1 ] && ! grep -qx "$CYBERINE_RUN" "$common"; then
        echo "$CYBERINE_RUN" >>"$common"
    fi
    echo "$token began" >"$directory/first"
    log began
    await_hint 1
    note_hints "$directory"
    sleep 600 >/dev/null 2>&1 &
    sleep 0.2
    for part in 1 2 3 4 5 6 7 8; do echo "$engine $part" >"$directory/$part"; done
    echo "$token finished" >"$directory/last"
    log finished
}

# Items 2 and 4 need the first, of which the planner knows only one. Each lists those that it saw.
item() {
    saw=$(ls work 2>/dev/null | grep "^${backlog}x" | grep -v "^$name" || true)
    case $name:$saw in
    *x[24]:*x1-* | *x[13]:*) ;;
    *) echo "STATUS: blocked" && return ;;
    esac
    directory=work/$CYBERINE_RUN
    mkdir -p "$directory"
    echo "$saw" >"$directory/saw"
    echo "$token began" >"$directory/first"
    log began
    sleep 0.2
    echo "$token finished" >"$directory/last"
    log finished
}

# The work is one commit on the target, and no task removes a line from these files.
drops_a_line() {
    git diff HEAD^ HEAD -- common | grep -q '^-r'
}

chunk() {
    printf '{"id": "%s", "title": "t", "prompt": "p", "ownsFiles": ["work/%s/%s/**"], "dependsOn": [%s]}' \
        "$1" "$CYBERINE_RUN" "$1" "$2"
}

log called
echo "$CYBERINE_JOB $(redis-cli -u "$REDIS_URL" incr uses 2>/dev/null)" >>"$DESK/uses"
echo "$token"
# The runs of a backlog are named b7, and b7x1-… to b7x4-… for its items.
name=${CYBERINE_RUN%%-*}
backlog=${name%x*}
case $CYBERINE_ROLE:$name in
order:*) echo '{"items": [{"item": 2, "after": [1]}, {"item": 3, "apart": [2]}]}' && exit ;;
review:b*x2) if [ $((${backlog#b} % 3)) != 2 ]; then echo "VERDICT: risk" && exit; fi ;;
implement:b*) item; exit ;;
esac
case $CYBERINE_ROLE in
implement | synthesize)
    # In every seventh run the agents ask, and work only once they have the answer.
    if [ $((number % 7)) = 1 ] && ! grep -q "The answer" "$CYBERINE_PROMPT_FILE"; then
        echo "QUESTION: Which?"
    else
        edit
    fi
    ;;
fix)
    rm -f "work/$CYBERINE_RUN"/*/flaw
    note_hints "work/$CYBERINE_RUN"
    if drops_a_line; then
        for file in common/*.txt; do
            lines=$({ git show "HEAD^:$file" && cat "$file"; } | awk '!seen[$0]++')
            echo "$lines" >"$file"
        done
    fi
    ;;
plan) echo "{\"chunks\": [$(chunk x), $(chunk y), $(chunk z '"x"')]}" ;;
judge) echo '{"winner": "A", "consensus": "c", "disagreement": "d", "unique": "u", "blind_spots": "b"}' ;;
review)
    case $name in r*) await_hint 2 ;; esac
    if drops_a_line || lacks_a_hint; then echo "VERDICT: reject"; else echo "VERDICT: approve"; fi
    ;;
mediate)
    # Half of the calls drop the target's side, and half of those say so.
    chance=$(($(echo "$token" | cksum | cut -d' ' -f1) % 4))
    unwanted='/^[<=>|]/d'
    if [ $chance -lt 2 ]; then unwanted='/^<<<<<<</,/^=======/d; /^>>>>>>>/d'; log dropped; fi
    for file in common/*.txt; do
        lines=$(sed "$unwanted" "$file")
        echo "$lines" >"$file"
    done
    if [ $chance = 0 ]; then echo "STATUS: blocked"; fi
    ;;
esac
