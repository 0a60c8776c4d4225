package main

import (
	"context"
	"errors"
	"regexp"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/testutil"
)

var scriptCommands = map[string]func(ts *testscript.TestScript, neg bool, args []string){
	// await SOCKET waits until a server answers there, and has indexed its directories.
	"await": func(ts *testscript.TestScript, _ bool, args []string) {
		var err error
		if !testutil.Poll(testutil.Patience, func() bool { err = askIfIndexed(ts.MkAbs(args[0])); return err == nil }) {
			ts.Fatalf("%v", err)
		}
	},
	// retry PATTERN COMMAND... repeats a command until it prints that. It is for lookups on other hosts, which miss if they are late.
	"retry": func(ts *testscript.TestScript, _ bool, args []string) {
		for range 5 {
			if ts.Check(ts.Exec(args[1], args[2:]...)); regexp.MustCompile("(?m)" + args[0]).MatchString(ts.ReadFile("stdout")) {
				return
			}
		}
		ts.Fatalf("no match for %#q", args[0])
	},
}

func askIfIndexed(path string) error {
	session, err := socket.Dial(context.Background(), path)
	if err != nil {
		return err
	}
	defer session.Close()
	stats, err := session.Stats(context.Background())
	if stats.DirsIndexing > 0 {
		return errors.New("it is still indexing")
	}
	return err
}
