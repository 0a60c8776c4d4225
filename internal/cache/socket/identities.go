package socket

import (
	"context"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// Announce implements proto.Session.
func (s *Session) Announce(ctx context.Context, r proto.Record) error {
	// The server would end the session for a list over its limit.
	if err := r.Check(); err != nil {
		return err
	}
	_, err := await[*Reply](ctx, s, s.start((*Announce)(&r)))
	return err
}

// Records implements proto.Session. It has a lookup's time, since a lookup may wait for it.
func (s *Session) Records(ctx context.Context, of proto.Stem) (proto.Records, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, lookupTimeout, errSlowLookup)
	defer cancel()
	answer, err := await[*Records](ctx, s, s.start(&GetRecords{Stem: of}))
	if err != nil {
		return proto.Records{}, err
	}
	return proto.Records(*answer), nil
}

// Identities implements proto.Session.
func (s *Session) Identities(ctx context.Context, directory uint64) ([]proto.Identity, error) {
	answer, err := await[*Identities](ctx, s, s.start(&GetIdentities{Directory: directory}))
	if err != nil {
		return nil, err
	}
	return answer.List, nil
}
