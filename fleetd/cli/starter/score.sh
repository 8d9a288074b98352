#!/bin/sh
# Put your evaluation here. This one scores a checksum of its arguments.
sum=$(echo "$1 $2" | cksum | cut -d ' ' -f 1)
echo "{\"score\": $((sum % 100))}"
