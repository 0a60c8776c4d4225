package launch

import (
	"errors"
	"slices"
)

// connectSGLang completes the user's own configuration of the linker, which may give the connector's settings.
func connectSGLang(command []string, socket string) ([]string, error) {
	const enableFlag, backendFlag, configFlag = "--enable-unified-cache-external-linker", "--unified-cache-external-linker-backend", "--unified-cache-external-linker-config"
	if err := checkConfigFile(command, backendFlag[2:]); err != nil {
		return nil, err
	}
	command, backends, err := takeFlags(command, func(name string) bool { return name == backendFlag })
	if err != nil {
		return nil, err
	} else if slices.ContainsFunc(backends, func(f flag) bool { return f.value != "dynamic" }) {
		return nil, errors.New(backendFlag + " names another cache: leave it out")
	}
	command, config, err := takeObject(command, configFlag, func(name string) bool { return name == configFlag })
	if err != nil {
		return nil, err
	}
	return config.complete(append(command, enableFlag, backendFlag, "dynamic"), configFlag, "linker", "TelpherLinker", "telpher.sglang", socket)
}
