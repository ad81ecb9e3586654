#!/bin/sh
# Stands for `cyberine` in a job. Opening the pipe beside this file asks for the check.
installed=@INSTALLED@

if [ "$1" != check ] && [ -n "$installed" ]; then
    exec "$installed" "$@"
elif [ "$*" != check ]; then
    echo 'In a job, run `cyberine check`, with no arguments.' >&2
    exit 2
fi

while IFS= read -r line; do
    case $line in
        =*) exit "${line#=}" ;;
        *) printf '%s\n' "${line#:}" ;;
    esac
done <"${0%/*}/reply"

echo 'This call got no answer, as when a later one takes its place. Run `cyberine check` again.' >&2
exit 2
