package main

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

const (
	variablePrefix = "TELPHER_"
	// dirsVariable holds a list with colons, where its flag takes one path whole.
	dirsVariable = "TELPHER_DIR"
)

// flaglessVariables are read by the command, but stand for no flag.
var flaglessVariables = []string{peerSecretVariable, etcdPasswordVariable, "TELPHER_LOG", "TELPHER_POOL", "TELPHER_UCX_LIBRARY"}

// serviceLink matches what Kubernetes sets in every pod for a service whose name begins with telpher.
var serviceLink = regexp.MustCompile(`_(PORT|SERVICE)(_|$)`)

// BeforeReset unsets the variables that are not to be read: those whose flag is
// given, and those that are empty, since deployment templates leave them so.
func (*commandLine) BeforeReset(ctx *kong.Context) error {
	var unread []string
	for _, step := range ctx.Path {
		if step.Flag != nil {
			unread = append(unread, step.Flag.Envs...)
		}
	}
	for _, name := range ourVariables() {
		if os.Getenv(name) == "" || slices.Contains(unread, name) {
			if err := os.Unsetenv(name); err != nil {
				return err
			}
		}
	}
	return nil
}

// BeforeResolve refuses a variable that is a slip away from a setting, and warns of any other that is none.
func (*serveCommand) BeforeResolve(ctx *kong.Context) error {
	known := slices.Clone(flaglessVariables)
	for _, flag := range ctx.Flags() {
		known = append(known, flag.Envs...)
	}
	for _, name := range ourVariables() {
		if slices.Contains(known, name) || serviceLink.MatchString(name) {
			continue
		}
		nearest := slices.MinFunc(known, func(a, b string) int { return edits(name, a) - edits(name, b) })
		// Any two short names are close.
		if edits(name, nearest) <= min(2, max(1, len(strings.TrimPrefix(nearest, variablePrefix))/3)) {
			return fmt.Errorf("%s is no setting: did you mean %s?", name, nearest)
		}
		fmt.Fprintf(os.Stderr, "telpher: warning: %s is no setting of serve, and is ignored\n", name)
	}
	return nil
}

func ourVariables() (names []string) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, variablePrefix) {
			names = append(names, name)
		}
	}
	return names
}

// edits counts the letters to add, drop or change on the way from a to b.
func edits(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
