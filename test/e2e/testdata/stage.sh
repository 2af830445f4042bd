#!/bin/sh
# A handler for the tests of other servers' protocols. Its prompt says what it does, and it leaves marks in $MARKS.
field() { printf %s "$batch" | sed -n "s/.*\"$1\":\"\([^\"]*\)\".*/\1/p"; }

env >"$MARKS/env-$RANK"
echo '{"type":"ready"}' >&4
while read -r batch <&3; do
  prompt=$(field prompt)$(field input)
  : >"$MARKS/$prompt-started-$RANK"
  case $prompt in
  endless*)
    until echo '{"type":"check"}' >&4 && read -r reply <&3 && [ "$reply" != "${reply#*true}" ]; do sleep 0.05; done
    : >"$MARKS/$prompt-stopped-$RANK"
    ;;
  gated*) until [ -e "$MARKS/$prompt" ]; do sleep 0.05; done ;;
  raise) [ "$RANK" = 0 ] && printf '%s\n' '{"type":"done","items":[{"error":"it broke\nat line 3"}]}' >&4 && continue ;;
  esac

  # The output is an OBJECT, whose one leaf has the prompt and all the input files.
  out=$(field result)
  if [ -n "$out" ] && [ "$RANK" = 0 ] && [ "$prompt" != idle ]; then
    printf '{"loss": NaN, "parts": ["%s-parts-0.pt"]}' "${out##*/}" >"$out"
    { printf %s "$prompt" && find "${out%/*}/../in" -type f 2>/dev/null | LC_ALL=C sort | xargs -r cat; } >"$out-parts-0.pt"
  fi
  echo "{\"type\":\"done\",\"items\":[{\"output\":\"drew $prompt\"}]}" >&4
done
