#!/bin/sh
# Stands for `cyberine` in a job. Opening the pipe beside this file asks for the check.
installed=@INSTALLED@

if [ "$1" != check ] && [ -n "$installed" ]; then
    exec "$installed" "$@"
elif [ "$*" != check ]; then
    echo 'In a job, run `cyberine check`, with no arguments.' >&2
    exit 2
fi

# Calls that start together share a pipe, so each message is read whole, and not byte by byte.
# The last one ends in a control character and the exit code.
end=$(printf '\4')
while message=$(command -p dd bs=65536 count=1 2>/dev/null) && [ -n "$message" ]; do
    printf '%s\n' "${message%"$end"?}"
    case $message in *"$end"?) exit "${message##*"$end"}" ;; esac
done <"${0%/*}/reply"

echo 'This call got no answer, as when another takes its place. Run `cyberine check` again.' >&2
exit 2
