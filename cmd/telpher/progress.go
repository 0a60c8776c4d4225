package main

import (
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

const (
	barInterval  = 100 * time.Millisecond
	lineInterval = 5 * time.Second
)

// A progress shows one stage at a time on standard error: as a bar on a terminal, and elsewhere as a line now and then.
type progress struct{ stop func() }

// stage begins a stage of total steps, or of an unknown number if total is negative. step may be called from any goroutine.
func (p *progress) stage(name string, total int) (step func()) {
	p.end()
	interval, erase := lineInterval, func() {}
	show := func(done int64) {
		if total < 0 {
			fmt.Fprintf(os.Stderr, "%s: %d\n", name, done)
		} else {
			fmt.Fprintf(os.Stderr, "%s: %d of %d\n", name, done, total)
		}
	}
	if term.IsTerminal(int(os.Stderr.Fd())) {
		bar := progressbar.NewOptions(total, progressbar.OptionSetWriter(os.Stderr), progressbar.OptionSetDescription(name),
			progressbar.OptionShowCount(), progressbar.OptionClearOnFinish(), progressbar.OptionSetSpinnerChangeInterval(0))
		// A bar that cannot be drawn is no reason to stop.
		interval, erase, show = barInterval, func() { _ = bar.Clear() }, func(done int64) { _ = bar.Set64(done) }
	}

	var done atomic.Int64
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for ticks := time.Tick(interval); ; {
			select {
			case <-ticks:
				show(done.Load())
			case <-stopping:
				erase()
				return
			}
		}
	}()
	p.stop = func() {
		close(stopping)
		<-stopped
	}
	return func() { done.Add(1) }
}

// end ends the current stage, if any. Call it before printing anything else.
func (p *progress) end() {
	if p.stop != nil {
		p.stop()
		p.stop = nil
	}
}
