// Package monitor serves a server's Prometheus metrics, health and readiness over HTTP.
package monitor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"regexp"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

const requestTimeout = 10 * time.Second

// A Monitor is a running HTTP server.
type Monitor struct {
	http     *http.Server
	registry *prometheus.Registry
	stages   *prometheus.HistogramVec
	watched  atomic.Pointer[watched]
}

type watched struct {
	serving    context.Context
	stats      func() proto.Stats
	conditions []Condition
}

// A Condition of readiness returns why clients cannot be served now, or nil.
type Condition func() error

func (w *watched) obstacles() (err error) {
	for _, condition := range w.conditions {
		err = errors.Join(err, condition())
	}
	return err
}

// Start listens on address. The server is healthy but not ready until Watch is called.
func Start(ctx context.Context, address string, log *slog.Logger) (*Monitor, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("metrics: %w", err)
	}
	m := &Monitor{
		registry: prometheus.NewRegistry(),
		stages: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name:    "telpher_stage_seconds",
			Help:    "Time that a lookup or a part spent in each stage.",
			Buckets: prometheus.ExponentialBuckets(10e-6, 3, 14),
		}, []string{"stage"}),
	}
	// The live heap shows a leak where the default figures only swing with the collector.
	liveHeap := collectors.WithGoCollectorRuntimeMetrics(collectors.GoRuntimeMetricsRule{Matcher: regexp.MustCompile("^/gc/heap/live:")})
	m.registry.MustRegister(m.stages, collectors.NewGoCollector(liveHeap), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{}))
	routes.HandleFunc("GET /healthz", m.health)
	routes.HandleFunc("GET /readyz", m.readiness)
	m.http = &http.Server{Handler: routes, ReadTimeout: requestTimeout, WriteTimeout: requestTimeout}
	go m.http.Serve(listener) //nolint:errcheck // It returns when Close is called.
	log.Info("metrics", "address", listener.Addr().String())
	return m, nil
}

// Observe records the time of a stage.
func (m *Monitor) Observe(stage owner.Stage, took time.Duration) {
	m.stages.WithLabelValues(string(stage)).Observe(took.Seconds())
}

// Watch starts reporting an owner's figures, and reports it ready while all conditions hold, until serving ends.
func (m *Monitor) Watch(serving context.Context, stats func() proto.Stats, conditions ...Condition) {
	m.registry.MustRegister(collector(stats))
	m.watched.Store(&watched{serving, stats, conditions})
}

// Close stops the server.
func (m *Monitor) Close() { m.http.Close() }

// health takes the owner's lock, so that a wedged owner fails the probe by timing out.
func (m *Monitor) health(w http.ResponseWriter, _ *http.Request) {
	if watched := m.watched.Load(); watched != nil {
		watched.stats()
	}
	fmt.Fprintln(w, "ok")
}

// readiness holds while directories are indexed or down, since clients are served all the same.
func (m *Monitor) readiness(w http.ResponseWriter, _ *http.Request) {
	switch watched := m.watched.Load(); {
	case watched == nil:
		http.Error(w, "starting", http.StatusServiceUnavailable)
	case watched.serving.Err() != nil:
		http.Error(w, "stopping", http.StatusServiceUnavailable)
	default:
		if err := watched.obstacles(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		s := watched.stats()
		fmt.Fprintf(w, "ok: %d directories, %d indexing, %d down\n", s.Dirs, s.DirsIndexing, s.DirsDown)
	}
}
