package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer"
)

func TestMain(m *testing.M) {
	if os.Getenv(consumerVariable) != "" {
		main()
		return
	}
	m.Run()
}

func TestTheExampleOnBothPaths(t *testing.T) {
	const n = tiles * cells
	for _, driver := range []string{"host", "cuda"} {
		for _, path := range []transfer.Path{"", transfer.TCP} {
			t.Run(driver+"/"+string(path), func(t *testing.T) {
				var out strings.Builder
				name := devicetest.Open(t, driver).Info().Name
				testutil.Check(t, withSide(t.Context(), name, func(s *side) error { return s.produce(&out, path) }))
				want := fmt.Sprintf("the consumer's 64 tiles add up to %d (direct: %v)\n", (n-1)*n*(2*n-1)/6, path == "")
				if out.String() != want {
					t.Errorf("got %q, want %q", out.String(), want)
				}
			})
		}
	}
}
