package main

import (
	"fmt"
	"os"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){
		"telpher": main,
		// Scripts can tell only success from failure, so this one prints the status.
		"telpher-status": func() { fmt.Println("status", run(os.Args[1:])) },
	})
}

func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{Dir: "testdata", RequireExplicitExec: true, Cmds: scriptCommands})
}

func TestOpenCLScripts(t *testing.T) {
	devicetest.Open(t, "opencl")
	testscript.Run(t, testscript.Params{Dir: "testdata/opencl", RequireExplicitExec: true, Setup: func(env *testscript.Env) error {
		// The loader and the driver find each other by these.
		for _, name := range []string{"OCL_ICD_FILENAMES", "OCL_ICD_VENDORS", "LD_LIBRARY_PATH"} {
			if value, set := os.LookupEnv(name); set {
				env.Setenv(name, value)
			}
		}
		env.Setenv("POCL_CACHE_DIR", env.WorkDir)
		return nil
	}})
}
