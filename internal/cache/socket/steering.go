package socket

import (
	"context"
	"encoding/json"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// Forget is a call, answered by a Report of proto.Erased.
type Forget proto.Erasure

func (m *Forget) code(c *codec) uint8 {
	codeSelection(c, &m.Selection)
	c.flag(&m.Everything)
	c.flag(&m.Expired)
	number(c, 1, &m.Reach)
	number(c, 8, &m.Directory)
	return 18
}

// A Report holds an answer as JSON, so that it can grow without a new version. A call that failed halfway has an error too.
type Report struct {
	JSON string
	Err  error
}

func (m *Report) code(c *codec) uint8 {
	c.text(&m.JSON, MaxReplyBytes/2)
	c.error(&m.Err)
	return 19
}

// GetStatus is a call, answered by a Report of proto.Status.
type GetStatus struct{}

func (*GetStatus) code(*codec) uint8 { return 23 }

// Pin is a call, answered by a Report of proto.Tally.
type Pin proto.Pinning

func (m *Pin) code(c *codec) uint8 {
	(*Prefetch)(&m.Target).code(c)
	number(c, 8, &m.For)
	return 24
}

// Prefetch is a call, answered by a Report of proto.Tally.
type Prefetch proto.Target

func (m *Prefetch) code(c *codec) uint8 {
	(*Lookup)(&m.Query).code(c)
	codeSelection(c, &m.Selection)
	return 25
}

func codeSelection(c *codec, s *proto.Selection) {
	list(c, &s.Stems, len(proto.Stem{}), proto.MaxRecords, func(c *codec, stem *proto.Stem) { c.raw(stem[:]) })
	c.text(&s.Model, proto.MaxFieldsBytes)
	byTenant := s.Tenant != nil
	if c.flag(&byTenant); byTenant && c.reading {
		s.Tenant = new(proto.Tenant)
	}
	if byTenant {
		c.raw(s.Tenant[:])
	}
}

// report answers a call that may wait. It ends early if its client leaves.
func report[T any](c *connection, call uint64, run func() (T, error)) {
	c.later(call, func() {
		answer, failure := run()
		text, _ := json.Marshal(answer) // It has only numbers that are finite, and texts.
		c.outbox.Send(call, &Report{string(text), failure})
	})
}

func (c *connection) forget(ctx context.Context, what proto.Erasure) (proto.Erased, error) {
	erased, err := c.owner.Forget(ctx, what)
	tenant := "any"
	if what.Tenant != nil {
		tenant = what.Tenant.String()
	}
	c.log.Info("forgot chunks on request", "tenant", tenant, "model", what.Model, "identities", what.Stems, "only_expired", what.Expired,
		"chunks", erased.Chunks, "unreached", len(erased.Unreached), "error", err)
	return erased, err
}

// ask makes a call that a Report answers, unless it is invalid: the server would end the session for a list over its limit.
func ask[T any](ctx context.Context, s *Session, m Message, invalid error) (answer T, err error) {
	if invalid != nil {
		return answer, invalid
	}
	r, err := await[*Report](ctx, s, s.start(m))
	if err != nil {
		return answer, err
	} else if err := json.Unmarshal([]byte(r.JSON), &answer); err != nil {
		return answer, err
	}
	return answer, r.Err
}

// Forget implements proto.Session.
func (s *Session) Forget(ctx context.Context, what proto.Erasure) (proto.Erased, error) {
	return ask[proto.Erased](ctx, s, (*Forget)(&what), what.Check())
}

// Status implements proto.Session.
func (s *Session) Status(ctx context.Context) (proto.Status, error) {
	return ask[proto.Status](ctx, s, &GetStatus{}, nil)
}

// Pin implements proto.Session.
func (s *Session) Pin(ctx context.Context, p proto.Pinning) (proto.Tally, error) {
	return ask[proto.Tally](ctx, s, (*Pin)(&p), p.Check())
}

// Prefetch implements proto.Session.
func (s *Session) Prefetch(ctx context.Context, t proto.Target) (proto.Tally, error) {
	return ask[proto.Tally](ctx, s, (*Prefetch)(&t), t.Check())
}
