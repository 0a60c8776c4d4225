// Package launch runs an engine beside the server that it is to use.
package launch

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
)

// An Engine is a kind of command that can be connected to a server.
type Engine struct {
	// Connect returns the command with the flags that make it use the server at a socket.
	Connect func(command []string, socket string) ([]string, error)
	// name is that of its program and of its Python package.
	name string
}

var engines = []Engine{{connectVLLM, "vllm"}, {connectSGLang, "sglang"}}

// Recognize finds the engine in a command, which may begin with others that pass their arguments on, such as numactl or python -m.
func Recognize(command []string) (Engine, error) {
	for i, word := range command {
		for _, engine := range engines {
			if module := i > 0 && command[i-1] == "-m"; filepath.Base(word) == engine.name || module && strings.HasPrefix(word, engine.name+".") {
				return engine, nil
			}
		}
	}
	return Engine{}, errors.New("the command after -- has to be `vllm serve MODEL ...` or `python -m sglang.launch_server ...`, and not within a shell's quotes or a script")
}

// A flag is one that was taken from a command. Its name has dashes for underscores, up to a dot.
type flag struct{ name, value string }

// takeFlags removes the flags that are wanted, each with its one value, in any of the spellings that Python's parsers take.
func takeFlags(command []string, wanted func(name string) bool) (rest []string, taken []flag, err error) {
	for i := 0; i < len(command); i++ {
		name, value, joined := strings.Cut(command[i], "=")
		if stem, _, _ := strings.Cut(name, "."); strings.HasPrefix(name, "--") {
			name = strings.ReplaceAll(stem, "_", "-") + name[len(stem):]
		}
		switch {
		case !strings.HasPrefix(name, "--") || !wanted(name):
			rest = append(rest, command[i])
			continue
		case !joined && i+1 == len(command):
			return nil, nil, errors.New(name + " lacks its value")
		case !joined:
			i++
			value = command[i]
		}
		taken = append(taken, flag{name, value})
	}
	return rest, taken, nil
}

// checkConfigFile refuses a setting in the engine's --config, which a flag would override without a word.
func checkConfigFile(command []string, setting string) error {
	_, files, err := takeFlags(command, func(name string) bool { return name == "--config" })
	for _, file := range files {
		// The engine reports a file that cannot be read, and has to get a pipe unread.
		if info, err := os.Stat(file.value); err != nil || !info.Mode().IsRegular() {
			continue
		}
		text, _ := os.ReadFile(file.value)
		for line := range strings.Lines(string(text)) {
			name, _, _ := strings.Cut(line, ":")
			if name = strings.ReplaceAll(strings.Trim(name, "\uFEFF \t\"'{"), "_", "-"); name == setting {
				return errors.New(file.value + " sets " + name + ": give that on the command line, where Telpher's settings can be added to it")
			}
		}
	}
	return err
}
