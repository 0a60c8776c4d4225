// Package workload generates request traces. The same arguments always give
// the same trace, and an id always follows the same ids, as in a real one.
package workload

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/telpher-io/telpher/cmd/telpher/internal/trace"
)

// ChatMaxChunks is the length of the longest request that Chat makes.
const ChatMaxChunks = 16

// Chat makes short conversations of a few turns, eight at a time, that share three system prompts.
func Chat(seed uint64, requests int) []trace.Request {
	return conversations{open: 8, prompts: 3, promptChunks: 2, firstTurn: 4, laterTurn: 2, meanTurns: 4, maxChunks: ChatMaxChunks}.generate(seed, requests)
}

// Agents makes long conversations, open of them at a time, that grow by a few
// chunks a turn until they end or reach maxChunks.
func Agents(seed uint64, requests, open, maxChunks int) []trace.Request {
	return conversations{open: open, prompts: 2, promptChunks: 8, firstTurn: 12, laterTurn: 6, meanTurns: 40, maxChunks: maxChunks}.generate(seed, requests)
}

// Documents asks one-off questions about documents of up to maxChunks, a few of them far more popular than the rest.
func Documents(seed uint64, requests, documents, maxChunks int) []trace.Request {
	g := newGenerator(seed)
	library := g.library(documents, maxChunks)
	return repeat(requests, func(int) []uint64 { return g.extend(library[g.popular(documents)], g.upTo(2)) })
}

// Scans is Documents interrupted by bursts of requests that never come again.
func Scans(seed uint64, requests, documents, maxChunks int) []trace.Request {
	g := newGenerator(seed)
	library := g.library(documents, maxChunks)
	return repeat(requests, func(i int) []uint64 {
		if i/documents%3 == 2 {
			return g.extend(nil, g.upTo(2*maxChunks))
		}
		return g.extend(library[g.popular(documents)], 1)
	})
}

// Loop reads the same documents in the same order, over and over.
func Loop(seed uint64, requests, documents, maxChunks int) []trace.Request {
	g := newGenerator(seed)
	library := g.library(documents, maxChunks)
	return repeat(requests, func(i int) []uint64 { return g.extend(library[i%documents], 1) })
}

// Shifting is Documents with the whole library replaced after every period requests.
func Shifting(seed uint64, requests, documents, maxChunks, period int) []trace.Request {
	g := newGenerator(seed)
	var library [][]uint64
	return repeat(requests, func(i int) []uint64 {
		if i%period == 0 {
			library = g.library(documents, maxChunks)
		}
		return g.extend(library[g.popular(documents)], 1)
	})
}

type conversations struct {
	open, prompts, promptChunks int
	firstTurn, laterTurn        int // the most chunks that a turn adds
	meanTurns, maxChunks        int
}

func (c conversations) generate(seed uint64, requests int) []trace.Request {
	g := newGenerator(seed)
	prompts := make([][]uint64, c.prompts)
	for i := range prompts {
		prompts[i] = g.extend(nil, c.promptChunks)
	}
	open := make([][]uint64, c.open)
	return repeat(requests, func(int) []uint64 {
		talk := &open[g.IntN(c.open)]
		if *talk == nil || len(*talk) >= c.maxChunks || g.IntN(c.meanTurns) == 0 {
			*talk = g.extend(prompts[g.popular(c.prompts)], g.upTo(c.firstTurn))
		} else {
			*talk = g.extend(*talk, g.upTo(c.laterTurn))
		}
		*talk = (*talk)[:min(len(*talk), c.maxChunks)]
		return *talk
	})
}

type generator struct{ *rand.Rand }

func newGenerator(seed uint64) *generator { return &generator{Rand: rand.New(rand.NewPCG(seed, 0))} }

// extend returns a copy of prefix followed by n chunks never seen before.
// Ids are random, so traces of different seeds share none.
func (g *generator) extend(prefix []uint64, n int) []uint64 {
	chunks := slices.Grow(slices.Clip(prefix), n)
	for range n {
		chunks = append(chunks, g.Uint64())
	}
	return chunks
}

func (g *generator) library(documents, maxChunks int) [][]uint64 {
	library := make([][]uint64, documents)
	for i := range library {
		library[i] = g.extend(nil, g.upTo(maxChunks))
	}
	return library
}

func (g *generator) upTo(n int) int { return 1 + g.IntN(n) }

// popular picks one of n, the k-th about 1/k as often as the first.
func (g *generator) popular(n int) int {
	return min(int(math.Pow(float64(n+1), g.Float64())), n) - 1
}

func repeat(n int, next func(i int) []uint64) []trace.Request {
	requests := make([]trace.Request, n)
	for i := range requests {
		requests[i].Chunks = next(i)
	}
	return requests
}
