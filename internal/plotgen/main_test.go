package main

import (
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

const header = "<!-- plot -->\n| a < b | x | y | z |\n|---|---|---|---|\n"

func TestBarsAreToScale(t *testing.T) {
	svg := string(testutil.Must(draw(header + "| one | 10 | 50 | 25 |\n\n| unmarked | 7 |\n"))(t))
	for _, part := range []string{`width="50.0"`, `width="250.0"`, `width="125.0"`, ">one<", "a &lt; b"} {
		if !strings.Contains(svg, part) {
			t.Errorf("the plot lacks %s:\n%s", part, svg)
		}
	}
}

func TestWhatCannotBeDrawnIsRefused(t *testing.T) {
	for _, page := range []string{"no table", header + "| one | 1 | 2 |\n", header + "| one | 1 | 2 | 3 ms |\n"} {
		if _, err := draw(page); err == nil {
			t.Errorf("%q was drawn", page)
		}
	}
}
