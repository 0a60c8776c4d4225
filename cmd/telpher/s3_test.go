package main

import (
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/s3test"
)

func TestS3Scripts(t *testing.T) {
	t.Parallel()
	t.Cleanup(s3test.Stop)
	folder := s3test.NewFolder(t)
	testscript.Run(t, testscript.Params{Dir: "testdata/s3", RequireExplicitExec: true, Cmds: scriptCommands, Setup: func(env *testscript.Env) error {
		env.Vars = append(env.Vars, folder.Env()...)
		env.Setenv("BUCKET", s3test.NewFolder(t).URL)
		env.Setenv("DEAD", "http://"+testutil.FreeAddress(t))
		return nil
	}})
}
