#!/bin/sh
# Answers $ANSWER. While that is "stored", it never answers the line that says "hang".
echo '{"type":"ready"}' >&4
while read -r batch <&3; do
  case "$ANSWER $batch" in stored*hang*) read -r _ <&3 ;; esac
  echo '{"type":"done","items":[{"output":"'"$ANSWER"'"}]}' >&4
done
