package kvcache_test

import (
	"context"
	"log/slog"
	"regexp"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/kvcache"
)

func TestStoreStartsAfterTheCallersEvent(t *testing.T) {
	everywhere(t, func(s *site) {
		s.open(kvcache.Options{})
		e, keys := s.attach(model(), 0, 2), prompt("a", 2)
		testutil.Check(s, e.worker.WaitReady(s.Context()))
		chunks := e.chunks(keys)
		e.compute(nil)
		staged := make([]device.Memory, 2)
		for i, tensor := range e.layout.Groups[0] {
			staged[i] = testutil.Must(s.device.Alloc(device.Pinned, tensor.Memory.Size()))(s)
			copy(staged[i].Bytes(), e.image(0, i, chunks))
		}

		// The right bytes reach the blocks only after the job has been submitted.
		release := devicetest.Hold(s, e.queue)
		for i, tensor := range e.layout.Groups[0] {
			testutil.Check(s, e.queue.Copy(tensor.Memory, staged[i]))
		}
		event := testutil.Must(e.queue.Record())(s)
		defer event.Close()
		job := testutil.Must(e.worker.Store(s.Context(), chunks, kvcache.JobOptions{After: event}))(s)
		time.Sleep(20 * time.Millisecond)
		if _, done := job.Poll(); done {
			s.Fatal("the job did not wait")
		}
		release()
		testutil.Must(job.Wait(s.Context()))(s)
		e.load(keys, kvcache.RAM)
	})
}

func TestJobsEndWithoutTheirEvent(t *testing.T) {
	everywhere(t, func(s *site) {
		s.open(kvcache.Options{})
		e, keys := s.attach(model(), 0, 2), prompt("a", 2)
		other := testutil.Must(e.namespace.Attach(e.layout))(s)
		e.store(keys)
		testutil.Check(s, e.worker.WaitReady(s.Context()))
		e.compute(nil)
		release := devicetest.Hold(s, e.queue)
		event := testutil.Must(e.queue.Record())(s)
		defer event.Close()
		load := func(ctx context.Context, w *kvcache.Worker) *kvcache.Job {
			return testutil.Must(w.Load(ctx, e.chunks(keys), kvcache.JobOptions{After: event}))(s)
		}
		soon, cancel := context.WithTimeout(s.Context(), 10*time.Millisecond)
		defer cancel()

		cancelled, expired, abandoned, closed := load(s.Context(), e.worker), load(soon, e.worker), load(s.Context(), e.worker), load(s.Context(), other)
		cancelled.Cancel()
		testutil.Check(s, other.Close())
		testutil.Check(s, other.Close())
		_, err := cancelled.Wait(s.Context())
		testutil.WantError(s, err, context.Canceled, "2 of 2")
		_, err = expired.Wait(s.Context())
		testutil.WantError(s, err, context.DeadlineExceeded)
		_, err = abandoned.Wait(soon)
		testutil.WantError(s, err, context.DeadlineExceeded)
		results, done := closed.Poll()
		testutil.Equal(s, "done once its worker is closed", done, true)
		testutil.WantError(s, results[1].Err, kvcache.ErrClosed)
		_, err = other.Load(s.Context(), nil, kvcache.JobOptions{})
		testutil.WantError(s, err, kvcache.ErrClosed)

		release()
		e.verify(nil)
		e.load(keys, kvcache.RAM)
	})
}

// Once a cancelled job is done, its blocks are the caller's: nothing may arrive later, and nothing half-copied may be kept.
func TestCancelInMidFlight(t *testing.T) {
	everywhere(t, func(s *site) {
		s.open(kvcache.Options{RAMBytes: 16 * MiB})
		e, stored := s.attach(model(), 0, 48), prompt("a", 48)
		e.store(stored)
		for round := range 8 {
			pause := time.Duration(round) * 100 * time.Microsecond
			job := testutil.Must(e.worker.Load(s.Context(), e.chunks(stored), kvcache.JobOptions{}))(s)
			time.Sleep(pause)
			job.Cancel()
			<-job.Done()
			e.compute(nil)
			e.verify(nil)

			keys := prompt(pause.String(), 48)
			chunks := e.chunks(keys)
			e.compute(chunks)
			job = testutil.Must(e.worker.Store(s.Context(), chunks, kvcache.JobOptions{}))(s)
			time.Sleep(pause)
			job.Cancel()
			results, _ := job.Wait(s.Context())
			loaded, _ := e.tryLoad(e.chunks(keys))
			for i := range results {
				testutil.Equal(s, "a chunk is there if its store succeeded", loaded[i].Err == nil, results[i].Err == nil)
			}
			e.lookup(stored, kvcache.LookupOptions{})
		}
	})
}

func TestCallerMayReuseItsSlices(t *testing.T) {
	everywhere(t, func(s *site) {
		s.open(kvcache.Options{})
		e, keys := s.attach(model(), 0, 2), prompt("a", 2)
		chunks := e.chunks(keys)
		e.compute(chunks)
		job := testutil.Must(e.worker.Store(s.Context(), chunks, kvcache.JobOptions{}))(s)
		clear(chunks[0].Blocks)
		clear(chunks)
		testutil.Must(job.Wait(s.Context()))(s)
		e.load(keys, kvcache.RAM)
		testutil.Equal(s, "results of an empty job", len(testutil.Must(testutil.Must(e.worker.Load(s.Context(), nil, kvcache.JobOptions{}))(s).Wait(s.Context()))(s)), 0)
	})
}

func TestCloseFinishesStores(t *testing.T) {
	everywhere(t, func(s *site) {
		s.openDir(kvcache.Options{})
		e, keys := s.attach(model(), 0, 20), prompt("a", 20)
		chunks := e.chunks(keys)
		e.compute(chunks)
		testutil.Must(e.worker.Store(s.Context(), chunks, kvcache.JobOptions{}))(s)
		testutil.Check(s, s.cache.Close(s.Context()))
		testutil.Equal(s, "files", len(s.usage().Files), 20)

		testutil.Check(s, s.cache.Close(s.Context()))
		_, lookupErr := e.namespace.Lookup(s.Context(), keys, kvcache.LookupOptions{})
		_, storeErr := e.worker.Store(s.Context(), chunks, kvcache.JobOptions{})
		_, attachErr := e.namespace.Attach(e.layout)
		_, subscribeErr := e.namespace.Subscribe(s.Context())
		for _, err := range []error{lookupErr, storeErr, attachErr, subscribeErr, s.cache.Flush(s.Context()), e.worker.WaitReady(s.Context())} {
			testutil.WantError(s, err, kvcache.ErrClosed)
		}
		testutil.Check(s, e.worker.Close())
	})
}

func TestDebugLogHasTheStages(t *testing.T) {
	everywhere(t, func(s *site) {
		var log testutil.Log
		opts := kvcache.Options{Logger: log.Logger(slog.LevelDebug)}
		s.openDir(opts)
		e, keys := s.attach(model(), 0, 2), prompt("a", 2)
		e.store(keys)
		s.openDir(opts)
		e.reattach()
		e.load(keys, kvcache.Disk)
		s.stop()
		const some = `[0-9.]*[1-9][0-9.]*[nµm]?s`
		for _, line := range []string{
			`msg=store job=\d+ chunks=2 failed=0 bytes=131072 total=T queued=T pack=\S+ dma=T`,
			`msg=write job=\d+ key=\w+ bytes=65536 queued=T checksum=T io=T`,
			`msg=load job=\d+ chunks=2 failed=0 bytes=131072 total=T queued=T pack=\S+ dma=T checksum=T io=T`,
		} {
			if !regexp.MustCompile(regexp.MustCompile("T").ReplaceAllLiteralString(line, some)).MatchString(log.String()) {
				s.Errorf("no line like %s in:\n%s", line, log.String())
			}
		}
	})
}
