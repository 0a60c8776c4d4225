package socket

import (
	"context"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// Identities returns those that have anything in the server's arena. directory is as in an Erasure.
func (s *Session) Identities(ctx context.Context, directory uint64) ([]proto.Identity, error) {
	answer, err := await[*Identities](ctx, s, s.start(&GetIdentities{Directory: directory}))
	if err != nil {
		return nil, err
	}
	return answer.List, nil
}

// Forget has the server drop chunks and their files, and returns how many were in its arena.
func (s *Session) Forget(ctx context.Context, what proto.Erasure) (ramChunks int64, err error) {
	answer, err := await[*Forgotten](ctx, s, s.start((*Forget)(&what)))
	if err != nil {
		return 0, err
	}
	return answer.RAMChunks, nil
}
