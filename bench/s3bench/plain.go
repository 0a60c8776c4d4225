package s3bench

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"path"
	"time"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/crc32c"
	"github.com/telpher-io/telpher/internal/s3client"
)

// plain is the baseline: the client alone, on the objects that the cache has written.
type plain struct {
	ctx         context.Context
	client      *s3client.Client
	connections int
	known       map[string]bool
	// memory has room for one prompt's objects.
	memory [][]byte
}

type object struct {
	name  string
	bytes int64
}

// newObjects returns the parts that no earlier call has.
func (p *plain) newObjects() (objects []object, err error) {
	err = p.client.List(p.ctx, p.client.Prefix, 0, func(name string, bytes int64) {
		if _, part := format.ParseName(path.Base(name)); part && !p.known[name] {
			p.known[name], objects = true, append(objects, object{name, bytes})
		}
	})
	return objects, p.explain(err)
}

// download times the requests alone, and checks the bytes afterwards.
func (p *plain) download(objects []object, samples *bench.Samples) error {
	for _, o := range objects[len(p.memory):] {
		p.memory = append(p.memory, make([]byte, o.bytes))
	}
	for _, file := range p.memory {
		clear(file)
	}
	err := samples.Time(func() error {
		var group errgroup.Group
		group.SetLimit(p.connections)
		for i, o := range objects {
			// As in the tier, the header comes with the first range.
			for from, to := int64(0), int64(proto.PageBytes); from < o.bytes; from = to {
				to = min(o.bytes, to+s3client.RangeBytes)
				into := p.memory[i][from:to]
				group.Go(func() error { return p.get(o.name, from, into) })
			}
		}
		return p.explain(group.Wait())
	})
	for i := 0; i < len(objects) && err == nil; i++ {
		if err = verify(p.memory[i]); err != nil {
			err = fmt.Errorf("the plain download of %s: %w", objects[i].name, err)
		}
	}
	return err
}

func (p *plain) get(name string, from int64, into []byte) error {
	var opts minio.GetObjectOptions
	if err := opts.SetRange(from, from+int64(len(into))-1); err != nil {
		return err
	}
	body, _, _, err := p.client.GetObject(p.ctx, p.client.Bucket, name, opts)
	if err != nil {
		return err
	}
	defer body.Close()
	_, err = io.ReadFull(body, into)
	return err
}

func verify(file []byte) error {
	header, err := format.Decode(file)
	if err == nil {
		err = header.Describes(header.Part, int64(len(file)))
	}
	for i := 0; err == nil && i < header.Pieces(); i++ {
		offset, size := header.Piece(i)
		err = header.CheckPiece(i, crc32c.Update(0, file[header.DataOffset()+offset:][:size]))
	}
	return err
}

func (p *plain) statEach(objects []object, samples *bench.Samples) error {
	return samples.Time(func() error {
		for _, o := range objects {
			if _, err := p.client.StatObject(p.ctx, p.client.Bucket, o.name, minio.StatObjectOptions{}); err != nil {
				return p.explain(err)
			}
		}
		return nil
	})
}

// removeAll empties the benchmark's own folder, also after an interrupt.
func (p *plain) removeAll() error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(p.ctx), time.Minute)
	defer cancel()
	var group errgroup.Group
	group.SetLimit(p.connections)
	err := p.client.List(ctx, p.client.Prefix, 0, func(name string, _ int64) {
		group.Go(func() error { return p.client.RemoveObject(ctx, p.client.Bucket, name, minio.RemoveObjectOptions{}) })
	})
	if err = cmp.Or(group.Wait(), err); err != nil {
		return p.client.Explain(ctx, "removing the benchmark's objects", err)
	}
	return nil
}

func (p *plain) explain(err error) error {
	if err == nil {
		return nil
	}
	return p.client.Explain(p.ctx, "measuring the baseline", err)
}
