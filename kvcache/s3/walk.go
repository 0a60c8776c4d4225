package s3

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/minio/minio-go/v7"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

var _ tier.Walker = (*store)(nil)

// prefixes returns those to list for a selection.
func (s *store) prefixes(of proto.Selection) (all []string) {
	top := s.client.Prefix
	if of.Tenant != nil {
		top = s.tenantFolder(*of.Tenant)
	}
	if !of.ByIdentity() && of.Tenant != nil && *of.Tenant == (proto.Tenant{}) {
		// A namespace begins with a digit, and the tenants' folder does not.
		for _, digit := range "0123456789abcdef" {
			all = append(all, top+string(digit))
		}
		return all
	} else if !of.ByIdentity() {
		return []string{top}
	}
	listed := map[proto.Stem]bool{}
	for _, stem := range of.Stems {
		if !listed[stem] {
			all, listed[stem] = append(all, top+stem.String()), true
		}
	}
	if of.Tenant == nil && len(all) > 0 {
		all = append(all, top+tenantsFolder)
	}
	return all
}

// Walk implements tier.Browser, a page at a time.
func (s *store) Walk(ctx context.Context, of proto.Selection, progress func(), visit func([]tier.Stored) error) error {
	var page []tier.Stored
	for _, prefix := range s.prefixes(of) {
		for object, err := range s.list(ctx, minio.ListObjectsOptions{Prefix: prefix, Recursive: true, MaxKeys: s.pageKeys}) {
			if progress(); err != nil {
				return s.client.Explain(ctx, "listing", err)
			} else if part, ok := s.partOf(object.Key); ok {
				page = append(page, tier.Stored{Part: part, Bytes: object.Size, Modified: object.LastModified.UnixNano()})
			}
			if len(page) == s.pageKeys {
				if err := visit(page); err != nil {
					return err
				}
				page = nil
			}
		}
	}
	return visit(page)
}

// Describe implements tier.Browser.
func (s *store) Describe(ctx context.Context, part proto.Part) (*format.Header, error) {
	start, v, err := s.readStart(ctx, part, proto.PageBytes)
	if size, _ := format.HeaderBytes(start); err == nil && size > proto.PageBytes {
		start, v, err = s.readStart(ctx, part, size)
	}
	if isMissing(err) {
		return nil, fmt.Errorf("%w: %s has no %s", proto.ErrNotFound, s.client, format.Name(part))
	} else if err != nil {
		return nil, s.client.Explain(ctx, "reading "+format.Name(part), err)
	}
	header, err := format.Decode(start)
	if err != nil {
		return nil, err
	}
	header.Form.Expiry = s.expiryOf(header, v)
	return header, header.Describes(part, v.bytes)
}

func (s *store) readStart(ctx context.Context, part proto.Part, size int64) (start []byte, v version, err error) {
	body, v, err := (&reading{store: s, name: s.object(part)}).get(ctx, 0, size)
	if err != nil {
		return nil, v, err
	}
	defer body.Close()
	start, err = io.ReadAll(io.LimitReader(body, size))
	return start, v, err
}

// isAlive reads the header of each shelf's first rank. One that is damaged is left to the load, which removes it.
func (s *store) isAlive(ctx context.Context, shelves []proto.Shelf, key proto.Key) (bool, error) {
	for _, shelf := range shelves {
		alive := false
		err := s.client.Ask(ctx, func(ctx context.Context) error {
			header, err := s.Describe(ctx, proto.Part{Shelf: shelf, Key: key})
			if alive = errors.Is(err, proto.ErrCorrupt) || err == nil && !header.Expired(time.Now()); alive || errors.Is(err, proto.ErrNotFound) {
				return nil
			}
			return err
		})
		if !alive {
			return false, err
		}
	}
	return true, nil
}

// Erase implements tier.Walker.
func (s *store) Erase(ctx context.Context, file tier.Stored) error {
	if err := s.client.RemoveObject(ctx, s.client.Bucket, s.object(file.Part), minio.RemoveObjectOptions{}); err != nil && !isMissing(err) {
		return s.client.Explain(ctx, "removing "+format.Name(file.Part), err)
	}
	return nil
}

// Settle implements tier.Walker. A removal that has been answered is durable.
func (*store) Settle(func()) error { return nil }
