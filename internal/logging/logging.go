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
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level})), nil
}
