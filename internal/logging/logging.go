// Package logging builds the logger that TELPHER_LOG asks for.
package logging

import (
	"fmt"
	"log/slog"
	"os"
)

// FromEnv returns a logger on standard error at the level that TELPHER_LOG
// names, or at fallback when the variable is not set.
func FromEnv(fallback slog.Level) (*slog.Logger, error) {
	level := fallback
	if name := os.Getenv("TELPHER_LOG"); name != "" {
		if err := level.UnmarshalText([]byte(name)); err != nil {
			return nil, fmt.Errorf("TELPHER_LOG=%q: want debug, info, warn or error", name)
		}
	}
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level, ReplaceAttr: sign})), nil
}

// sign names Telpher after each line's time, since its lines end up among an engine's.
func sign(groups []string, a slog.Attr) slog.Attr {
	if len(groups) > 0 || a.Key != slog.TimeKey || a.Value.Kind() != slog.KindTime {
		return a
	}
	return slog.Group("", slog.TimeKey, a.Value.Time().Format("2006-01-02T15:04:05.000Z07:00"), "app", "telpher")
}
