#!/usr/bin/env bash
# Usage: compile_once.sh FOLDER COMPILER ARGUMENTS... -o OUTPUT
# The many processes of one test run would each spend seconds on the same build. FOLDER lasts for that run only.
set -euo pipefail
command=("${@:2:$#-2}")
built="$1/$(echo "${command[@]}" | cksum | cut -d' ' -f1).so"
[ -e "$built" ] || { "${command[@]}" "$built.$$" && mv "$built.$$" "$built"; }
cp "$built" "${!#}"
