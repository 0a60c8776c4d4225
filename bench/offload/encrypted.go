package offload

import (
	"crypto/rand"
	"encoding/hex"
	"os"
	"path/filepath"

	"github.com/telpher-io/telpher/kvcache"
)

// encryptedFiles compares cached files with a key and without. The baseline runs before and after, so that a machine that drifts favours neither.
func (s *suite) encryptedFiles() error {
	key, keyFile := make([]byte, 32), filepath.Join(s.Dir, "keys")
	_, _ = rand.Read(key) // It never fails.
	if err := os.WriteFile(keyFile, hex.AppendEncode(nil, key), 0o600); err != nil {
		return err
	}
	warm, plain, encrypted := s.Quick, map[string][]fileSamples{}, map[string][]fileSamples{}
	measure := func(into map[string][]fileSamples, name, keyFile string, rounds int) func() error {
		return func() error {
			return s.inFiles(s.workloads, name, kvcache.Options{KeyFile: keyFile}, func(r *rig, dir string) error {
				if into[r.name] == nil {
					into[r.name] = make([]fileSamples, len(s.data))
				}
				if err := r.warmUp(&warm, dir); err != nil {
					return err
				}
				return s.takeTurns(rounds, nothing, func(i int) error { return r.cachePass(&into[r.name][i], dir, false) })
			})
		}
	}
	rounds := s.rounds(4, 1)
	err := steps(measure(plain, "before", "", (rounds+1)/2), measure(encrypted, "encrypted", keyFile, rounds), measure(plain, "after", "", rounds/2))
	if err != nil {
		return err
	}
	const baseline = "the same without a key"
	for _, w := range s.workloads {
		for i, d := range s.data {
			ours, theirs := &encrypted[w.name][i], &plain[w.name][i]
			s.compare("encrypted files store "+w.title(d), ours.store.Rates(w.bytes()), "GB/s", baseline, theirs.store.Rates(w.bytes()))
			s.compare("encrypted files load "+w.title(d), ours.load.Rates(w.bytes()), "GB/s", baseline, theirs.load.Rates(w.bytes()))
		}
	}
	return nil
}
