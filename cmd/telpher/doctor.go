package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"unicode"

	"github.com/telpher-io/telpher/doctor"
	"github.com/telpher-io/telpher/internal/userpath"
	"github.com/telpher-io/telpher/kvcache"
)

type doctorCommand struct {
	Serve  serveCommand `embed:""`
	Server string       `path:"file" placeholder:"SOCKET" help:"The same as --socket."`
	Device []string     `placeholder:"NAME" help:"Devices that have to work. Default: every GPU."`
	Python string       `path:"file" placeholder:"FILE" help:"Interpreter of the engine's environment. Default: python3."`
}

func (c *doctorCommand) Run(ctx context.Context, out *output) (err error) {
	// The paths have been expanded, and are not to be read a second time.
	s := &c.Serve
	opts := doctor.Options{Devices: c.Device, Python: c.Python, Cache: kvcache.Options{
		Server: userpath.URL(cmp.Or(c.Server, s.Socket)), RAMBytes: int64(s.RAM), CapacityBytes: int64(s.Capacity), SharedDir: userpath.URL(s.SharedDir), KeyFile: userpath.URL(s.KeyFile),
	}}
	for _, dir := range s.Dir {
		opts.Cache.Dirs = append(opts.Cache.Dirs, userpath.URL(dir))
	}
	if _, err := s.s3Backends(s.S3); err != nil {
		return err
	} else if s.S3 != nil {
		opts.S3 = new(s.s3Options(*s.S3))
	}
	if opts.Peers, err = s.peerOptions(); err != nil {
		return err
	}
	report, err := doctor.Run(ctx, opts)
	if err != nil {
		return err
	}
	if failed := len(report.Failed()); failed > 0 {
		err = fmt.Errorf("%d of %d checks failed", failed, len(report.Checks))
	}
	return cmp.Or(out.report(report, func(w io.Writer) {
		for _, check := range report.Checks {
			if check.OK {
				fmt.Fprintf(w, "ok\t%s\t%s\n", inOneLine(check.Name), inOneLine(check.Detail))
			} else {
				fmt.Fprintf(w, "FAILED\t%s\t%s\n\t\t%s\n", inOneLine(check.Name), inOneLine(check.Detail), inOneLine(check.Remedy))
			}
		}
	}), err)
}

// inOneLine keeps a path or a server's message from acting on the table or the terminal.
func inOneLine(text string) string {
	return strings.Join(strings.FieldsFunc(text, unicode.IsControl), " ")
}
