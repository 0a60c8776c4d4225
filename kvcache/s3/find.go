package s3

import (
	"context"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

const (
	// maxAhead bounds the keys that one Find asks for at once, and maxQuestions those of all.
	maxAhead     = 64
	maxQuestions = 256
	// lingering lets the requests beyond a miss finish, since cancelling one costs its connection.
	lingering = time.Second
)

type answer struct {
	whole bool
	err   error
}

// Find asks for 1, 8 and then 64 keys at a time. So a new prompt costs one
// request, and a long prefix one round trip for 64 keys.
func (s *store) Find(ctx context.Context, q tier.Query) (found []bool, err error) {
	asking, stop := context.WithCancel(s.life)
	defer func() {
		if err != nil {
			stop()
		} else {
			time.AfterFunc(lingering, stop)
		}
	}()
	var pending []chan answer
	for len(found) < len(q.Keys) && ctx.Err() == nil {
		ahead := maxAhead
		if !q.Each {
			ahead = min(ahead, 1+7*len(found))
		}
		var tokens chan<- struct{}
		var oldest <-chan answer
		next := len(found) + len(pending)
		if len(pending) < ahead && next < len(q.Keys) {
			tokens = s.questions
		}
		if len(pending) > 0 {
			oldest = pending[0]
		}
		select {
		case <-ctx.Done():
		case tokens <- struct{}{}:
			pending = append(pending, s.ask(asking, slices.Clone(q.Shelves), q.Keys[next], q.Expiring))
		case a := <-oldest:
			if a.err != nil {
				return found, s.client.Explain(ctx, "looking up", a.err)
			}
			if !a.whole && !q.Each {
				return found, nil
			}
			found, pending = append(found, a.whole), pending[1:]
		}
	}
	if len(found) < len(q.Keys) {
		return found, s.client.Explain(ctx, "looking up", ctx.Err())
	}
	return found, nil
}

// ask takes over a token of s.questions.
func (s *store) ask(ctx context.Context, shelves []proto.Shelf, key proto.Key, expiring bool) chan answer {
	reply := make(chan answer, 1)
	go func() {
		whole, err := s.isWhole(ctx, shelves, key)
		if whole && expiring {
			whole, err = s.isAlive(ctx, shelves, key)
		}
		<-s.questions
		reply <- answer{whole, err}
	}()
	return reply
}
