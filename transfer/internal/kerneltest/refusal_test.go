package kerneltest

import (
	"errors"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

func TestRefusalsNameTheIndex(t *testing.T) {
	each(t, []way{nearDirect, nearProxy}, func(t *testing.T, r *rig) {
		local, remote, goneHere, goneThere := r.local(t, open(64)), r.remote(t, open(64)), r.local(t, open(64)), r.remote(t, open(64))
		readable := r.remote(t, Allocation{Size: 64, Access: transfer.ReadOnly})
		private := r.remote(t, Allocation{Size: 64, Access: transfer.LocalOnly})
		skewed := r.remote(t, Allocation{Size: 64, Plain: true, Skew: 4, Access: transfer.ReadWrite})
		testutil.Check(t, r.Deregister(goneHere.Key, nil))
		r.ask(t, "Deregister", goneThere.Key, nil)
		type spans = []transfer.Span
		here, there := local.Span(0, 8), remote.Span(0, 8)
		for _, c := range []struct {
			local, remote, inline spans
			opts                  transfer.KernelOptions
			want                  error
			text                  string
		}{
			{local: spans{here, here, here}, remote: spans{there, there}, want: transfer.ErrInvalid, text: "descriptor 2 has no partner"},
			{local: spans{here.Strided(2, 8)}, remote: spans{there, remote.Span(8, 9)}, want: transfer.ErrInvalid, text: "descriptor 1 has 8 bytes"},
			{local: spans{here, local.Span(60, 8)}, remote: spans{there, there}, want: transfer.ErrInvalid, text: "local span 1"},
			{local: spans{here, goneHere.Span(0, 8)}, remote: spans{there, there}, want: transfer.ErrClosed, text: "local span 1"},
			{local: spans{here, there}, remote: spans{there, there}, want: transfer.ErrInvalid, text: "local span 1"},
			{local: spans{here, here}, remote: spans{there, goneThere.Span(0, 8)}, want: transfer.ErrStale, text: "remote span 1"},
			{local: spans{here, here}, remote: spans{there, here}, want: transfer.ErrStale, text: "remote span 1"},
			{local: spans{here, here}, remote: spans{there, private.Span(0, 8)}, want: transfer.ErrDenied, text: "descriptor 1"},
			{inline: spans{there, goneThere.Span(0, 8)}, want: transfer.ErrStale, text: "inline span 1"},
			{inline: spans{there, {}}, want: transfer.ErrInvalid, text: "inline span 1"},
			{inline: spans{there.Strided(2, 12)}, want: transfer.ErrInvalid, text: "inline descriptor 1: invalid argument: a signal at offset 12"},
			{inline: spans{there, skewed.Span(0, 8)}, want: transfer.ErrInvalid, text: "inline descriptor 1"},
			{inline: spans{there, readable.Span(0, 8)}, want: transfer.ErrDenied, text: "inline descriptor 1"},
			{opts: transfer.KernelOptions{Channels: 257}, want: transfer.ErrInvalid, text: "257 channels"},
			{opts: transfer.KernelOptions{RingCommands: 100}, want: transfer.ErrInvalid, text: "100 commands"},
		} {
			c.opts.Device = r.device
			_, handle, err := r.endpoint.PrepareKernel(t.Context(), c.local, c.remote, c.inline, c.opts)
			if handle != 0 || !errors.Is(err, c.want) || !strings.Contains(err.Error(), c.text) {
				t.Errorf("got %v, want %v with %q", err, c.want, c.text)
			}
		}
		_, _, err := r.endpoint.PrepareKernel(t.Context(), nil, nil, spans{there}, transfer.KernelOptions{})
		if !errors.Is(err, transfer.ErrInvalid) || !strings.Contains(err.Error(), "KernelOptions.Device") {
			t.Errorf("without a device: got %v", err)
		}
	})
}
