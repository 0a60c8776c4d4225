package main

import (
	"strings"
	"testing"

	"github.com/telpher-io/telpher/cmd/telpher/internal/store"
	"github.com/telpher-io/telpher/internal/testutil"
)

func TestDifferencesStayTextAndShowWhereTheyAre(t *testing.T) {
	long, differs := strings.Repeat("é", 100), []string{"a\x1b[2J", "long", "only"}
	var shown strings.Builder
	showDifferences(&shown, []*store.Identity{
		{Digest: "1111", Model: "m\n", Differs: differs, Fields: map[string]string{"a\x1b[2J": "\t\u202e\xff", "long": long + "x" + long}},
		{Digest: "2222", Model: "m\n", Differs: differs, Fields: map[string]string{"a\x1b[2J": "", "long": long + "y", "only": long}},
	})
	testutil.Equal(t, "the text", shown.String(), strings.Join([]string{
		"", `The identities of "m\n" differ in:`,
		`  "a\x1b[2J"` + "\t1111\t" + `"\t\u202e\xff"`,
		"  \t2222\t" + `""`,
		"  long\t1111\t…" + long[:24] + "x" + long[:46] + "…",
		"  \t2222\t…" + long[:24] + "y",
		"  only\t2222\t" + long[:72] + "…", "",
	}, "\n"))
}
