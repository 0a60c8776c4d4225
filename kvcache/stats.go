package kvcache

import "context"

// Stats returns the cache's figures, or [ErrUnavailable] while the server is down.
func (c *Cache) Stats(ctx context.Context) (Stats, error) {
	if c.zero() {
		return Stats{}, errNoCache
	}
	l, err := c.acquire()
	if err != nil {
		return Stats{}, err
	}
	defer l.users.Done()
	s, err := l.Stats(ctx)
	return publicStats(s), err
}
