package main

import (
	"regexp"
	"strings"
)

const commentColumns = 110

var wordStart = regexp.MustCompile(`([a-z0-9])([A-Z])|([A-Z])([A-Z][a-z])`)

// snake turns RAMCapacityBytes into ram_capacity_bytes.
func snake(name string) string {
	return strings.ToLower(wordStart.ReplaceAllString(name, "$1${3}_$2$4"))
}

// camel turns tier_stats into TierStats.
func camel(name string) (joined string) {
	for word := range strings.SplitSeq(name, "_") {
		joined += strings.ToUpper(word[:1]) + word[1:]
	}
	return joined
}

// wrap breaks text into lines, and begins all but the first with indent.
func wrap(indent, text string) string {
	var lines []string
	for _, word := range strings.Fields(text) {
		if last := len(lines) - 1; last >= 0 && len(indent)+len(lines[last])+len(word) < commentColumns {
			lines[last] += " " + word
		} else {
			lines = append(lines, word)
		}
	}
	return strings.Join(lines, "\n"+indent)
}
