#!/bin/bash
# Runs ATC with its own flags, given as --flag=value, for atc.toml.
set -euo pipefail
shopt -s nullglob dotglob

atc=$(command -v atc) || { echo "atc is not on the PATH: source CANN's set_env.sh" >&2; exit 127; }

# ATC refuses a path with other characters than these, even if only a link leads to it.
plain() (LC_ALL=C && printf %s "${1//[^A-Za-z0-9._\/-]/_}")

parent=$(realpath -- "${TMPDIR:-/tmp}")
[[ $(plain "$parent") == "$parent" ]] || parent=/tmp
work=$(mktemp -d "$parent/atc.XXXXXXXX")
trap 'rm -rf "$work"' EXIT
mkdir "$work/out"

flags=()
for flag in "$@"; do
    name=${flag%%=*} value=${flag#*=}
    if [[ $name == --output ]]; then
        output=$(realpath -m -- "$value")
        stem=$(plain "${value##*/}")
        flag=--output=$work/out/$stem
    elif [[ $name == --* && -f $value ]]; then
        folder=$(mktemp -d "$work/in.XXXXXXXX")
        copy=$folder/$(plain "${value##*/}")
        if [[ $name == --model ]]; then  # ATC looks for weights beside it, and does not check them.
            ln -s -- "$(realpath -- "$(dirname -- "$value")")"/* "$folder"
        fi
        cp --remove-destination -- "$value" "$copy"
        flag=$name=$copy
    fi
    flags+=("$flag")
done
: "${output:?give ATC an --output=}"

# ATC takes python3 from the PATH, and needs an older protobuf than gearsweep's environment has.
path=${ATC_PYTHON:+$(dirname -- "$ATC_PYTHON"):}
IFS=: read -ra folders <<<"$PATH"
for folder in "${folders[@]}"; do
    if ! [[ -e $folder/gearsweep && (-e $folder/../pyvenv.cfg || -e $folder/../conda-meta) ]]; then
        path+=$folder:
    fi
done

(cd "$work/out" && unset VIRTUAL_ENV && PATH=${path%:} "$atc" "${flags[@]}")

for made in "$work"/out/*; do
    name=${made##*/}
    case $name in
        "$stem"*) mv -- "$made" "$output${name#"$stem"}" ;;
        *) mv -- "$made" "${output%/*}/" ;;
    esac
done
