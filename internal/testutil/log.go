package testutil

import (
	"log/slog"
	"strings"
	"sync"
)

// A Log collects text that goroutines write while a test reads it. The zero value is ready.
type Log struct {
	mu   sync.Mutex
	text strings.Builder
}

// Logger returns a logger that writes records of level and above to l, as text.
func (l *Log) Logger(level slog.Level) *slog.Logger {
	return slog.New(slog.NewTextHandler(l, &slog.HandlerOptions{Level: level}))
}

func (l *Log) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *Log) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// Count returns how often words have been written.
func (l *Log) Count(words string) int { return strings.Count(l.String(), words) }
