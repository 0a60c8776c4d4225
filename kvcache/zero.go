package kvcache

import "github.com/telpher-io/telpher/internal/cache/proto"

// A nil or zero value, such as a failed call returns, refuses everything but Close.
var (
	errNoCache        = proto.Invalidf("a Cache that Open did not make")
	errNoNamespace    = proto.Invalidf("a Namespace that no Cache made")
	errNoWorker       = proto.Invalidf("a Worker that Attach did not make")
	errNoJob          = proto.Invalidf("a Job that was never started")
	errNoSubscription = proto.Invalidf("a Subscription that Subscribe did not make")
)

func (c *Cache) zero() bool        { return c == nil || c.life == nil }
func (n *Namespace) zero() bool    { return n == nil || n.cache == nil }
func (w *Worker) zero() bool       { return w == nil || w.port == nil }
func (j *Job) zero() bool          { return j == nil || j.worker == nil }
func (s *Subscription) zero() bool { return s == nil || s.among == nil }
