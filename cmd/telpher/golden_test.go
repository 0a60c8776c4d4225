package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/cmd/telpher/internal/plan"
	"github.com/telpher-io/telpher/cmd/telpher/internal/replay"
	"github.com/telpher-io/telpher/cmd/telpher/internal/store"
	"github.com/telpher-io/telpher/doctor"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/keytest"
	"github.com/telpher-io/telpher/kvcache"
)

func TestGoldenCommandLine(t *testing.T) {
	testutil.Golden(t, "command.txt", describeCommand(newParser(new(commandLine)).Model.Node))
}

func describeCommand(command *kong.Node) (lines []string) {
	name, required := command.FullPath(), ""
	for i, argument := range command.Positional {
		lines = append(lines, fmt.Sprintf("%s: argument %d is %s", name, i+1, argument.Name))
		if argument.Required {
			required += " " + argument.Name
		}
	}
	for _, flag := range command.Flags {
		if flag.Hidden {
			continue
		}
		prefix := name + ": --" + flag.Name
		lines = append(lines, prefix+" takes "+strings.NewReplacer("*", "", "main.", "").Replace(flag.Target.Type().String()))
		for _, variable := range flag.Envs {
			lines = append(lines, prefix+" reads "+variable)
		}
		for choice := range strings.FieldsSeq(strings.Join(flag.EnumSlice(), " ")) {
			lines = append(lines, prefix+" may be "+choice)
		}
		if flag.Required {
			required += " --" + flag.Name
		}
	}
	for _, child := range command.Children {
		if !child.Hidden {
			lines = append(lines, describeCommand(child)...)
		}
	}
	return append(lines, name+": requires ["+strings.TrimSpace(required)+"]")
}

// Each report's type gives the keys, also those that a run may leave out. A run shows that it is the right type.
func TestGoldenReports(t *testing.T) {
	dir, trace := t.TempDir(), filepath.Join(t.TempDir(), "trace")
	testutil.Check(t, os.WriteFile(trace, []byte(`{"hash_ids": [1, 2]}`), 0o600))
	noEngine := filepath.Join(t.TempDir(), "python")
	testutil.Check(t, os.WriteFile(noEngine, []byte("#!/bin/sh\necho {}"), 0o700))
	server := "--server=" + servertest.Start(t, owner.Config{RAMBytes: 16 << 20}).Socket
	runForJSON(t, new(replay.Report), "replay", trace, "--model=tiny", "--device=host", server)
	var lines []string
	for _, report := range []struct {
		name     string
		args     []string
		document any
	}{
		{"devices", nil, new(deviceList)},
		{"doctor", []string{"--device=host", "--python", noEngine}, new(doctor.Report)},
		{"plan", []string{trace, "--chunks=1"}, new(plan.Report)},
		{"replay", []string{trace, "--model=tiny", "--device=host", "--ram=16MiB", "--dir", dir}, new(replay.Report)},
		{"status", []string{server}, new(kvcache.Status)},
		{"pin", []string{server, "--all", "--for=1h"}, new(kvcache.Tally)},
		{"prefetch", []string{server, "--all"}, new(kvcache.Tally)},
		{"forget", []string{server, "--all"}, new(kvcache.Erased)},
		{"store stat", []string{dir}, new(store.Summary)},
		{"store ls", []string{dir}, new(identityList)},
		{"store verify", []string{dir}, new(store.Verdict)},
		{"store rekey", []string{t.TempDir(), "--key-file", keytest.File(t, "a")}, new(store.Rekeying)},
		{"store trim", []string{dir, "--capacity=1GB"}, new(store.Removal)},
		{"store ls IDENTITY", []string{dir, ""}, new(chunkList)},
		{"store rm", []string{dir, ""}, new(store.Removal)},
	} {
		lines = append(lines, testutil.JSONKeys(report.name+": ", reflect.TypeOf(report.document))...)
		args := append(strings.Fields(strings.TrimSuffix(report.name, "IDENTITY")), report.args...)
		if last := len(args) - 1; args[last] == "" {
			var listed identityList
			runForJSON(t, &listed, "store", "ls", dir)
			args[last] = listed.Identities[0].Digest
		}
		runForJSON(t, report.document, args...)
	}
	// Every benchmark prints this type, as their scripts check.
	testutil.Golden(t, "reports.txt", append(lines, testutil.JSONKeys("bench: ", reflect.TypeFor[bench.Report]())...))
}

func runForJSON(t *testing.T, document any, args ...string) {
	var printed, again bytes.Buffer
	command := testutil.Must(newParser(new(commandLine)).Parse(args))(t)
	testutil.Check(t, execute(t.Context(), command, &output{json: true, stdout: &printed}))
	testutil.Check(t, json.Unmarshal(printed.Bytes(), document))
	testutil.Check(t, (&output{json: true, stdout: &again}).report(document, nil))
	if printed.String() != again.String() {
		t.Errorf("%s prints %s, which is no %T", args, &printed, document)
	}
}
