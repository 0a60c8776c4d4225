package main

// #include "telpher.h"
import "C"

import (
	"cmp"

	"github.com/telpher-io/telpher/kvcache"
)

//export telpherStats
func telpherStats(handle C.telpher_handle, out *C.telpher_stats) C.telpher_status {
	return serve(func() error { return writeStats(handle, out, cStats) })
}

//export telpherTierStats
func telpherTierStats(handle C.telpher_handle, tier C.int32_t, out *C.telpher_tier_stats) C.telpher_status {
	return serve(func() error {
		if tier < C.TELPHER_TIER_PEER || tier > C.TELPHER_TIER_S3 {
			return invalidf("tier %d: want that of peers, a shared directory or S3", tier)
		}
		return writeStats(handle, out, func(s kvcache.Stats) C.telpher_tier_stats {
			return cTierStats([...]kvcache.TierStats{s.Peer, s.Shared, s.S3}[tier-C.TELPHER_TIER_PEER])
		})
	})
}

func writeStats[T any](handle C.telpher_handle, out *T, pick func(kvcache.Stats) T) error {
	c, handleErr := find[*cache](handle, "cache")
	outErr := checkSize("stats", out)
	if err := cmp.Or(handleErr, outErr); err != nil {
		return err
	}
	ctx, cancel := within(answerTimeout)
	defer cancel()
	s, err := c.Stats(ctx)
	fill(out, pick(s))
	return err
}

func oneIf(condition bool) C.int64_t {
	if condition {
		return 1
	}
	return 0
}
