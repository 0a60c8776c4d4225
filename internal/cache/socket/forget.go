package socket

import (
	"context"
	"fmt"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// Identities returns those that have anything in the server's arena. directory is as in an Erasure.
func (s *Session) Identities(ctx context.Context, directory uint64) ([]proto.Identity, error) {
	answer, err := callSince2[*Identities](ctx, s, &GetIdentities{Directory: directory})
	if err != nil {
		return nil, err
	}
	return answer.List, nil
}

// Forget has the server drop chunks and their files, and returns how many were in its arena.
func (s *Session) Forget(ctx context.Context, what proto.Erasure) (ramChunks int64, err error) {
	answer, err := callSince2[*Forgotten](ctx, s, (*Forget)(&what))
	if err != nil {
		return 0, err
	}
	return answer.RAMChunks, nil
}

// callSince2 makes a call that version 1 of the protocol lacks.
func callSince2[T Message](ctx context.Context, s *Session, call Message) (answer T, err error) {
	if s.version < 2 {
		return answer, fmt.Errorf("it is of an earlier release, whose protocol (version %d) cannot remove chunks", s.version)
	}
	return await[T](ctx, s, s.start(call))
}
