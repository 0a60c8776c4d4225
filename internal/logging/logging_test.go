package logging

import (
	"log/slog"
	"regexp"
	"strings"
	"testing"
)

func TestALineNamesTelpher(t *testing.T) {
	var line strings.Builder
	slog.New(slog.NewTextHandler(&line, &slog.HandlerOptions{ReplaceAttr: sign})).Info("serving", "tiers", 2)
	if !regexp.MustCompile(`^time=\d{4}-\S+\.\d{3}\S+ app=telpher level=INFO msg=serving tiers=2\n$`).MatchString(line.String()) {
		t.Errorf("got %q", line.String())
	}
}
