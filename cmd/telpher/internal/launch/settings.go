package launch

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/dustin/go-humanize"

	"github.com/telpher-io/telpher/internal/userpath"
)

const (
	socketVariable, dirVariable, replaceVariable = "TELPHER_SOCKET", "TELPHER_DIR", "TELPHER_REPLACE"
	capacityVariable, quotaVariable              = "TELPHER_CAPACITY", "TELPHER_QUOTA"
	ttlVariable                                  = "TELPHER_TTL"
)

var (
	// safeguards are the settings that an engine must not go without.
	safeguards = []string{"TELPHER_KEY_FILE", ttlVariable, quotaVariable}
	diskQuota  = regexp.MustCompile(`(^|,)\s*disk\s*=[^,;]*`)
)

// Settings say how to start a `telpher serve`. Each goes by the name of its variable.
type Settings struct {
	program, socket string
	flags           []*kong.Flag
	// typed has the flags' values and all paths, which are absolute. A secret that came in a variable stays in one.
	typed     map[string][]string
	variables map[string]string
}

// OwnSettings reads args, which the parser has accepted, and this process's variables. flags are those of serve.
func OwnSettings(flags []*kong.Flag, args []string) (Settings, error) {
	program, err := os.Executable()
	return readSettings(flags, program, ".", args, os.Environ()), err
}

// settingsOf returns those of a process, if it is a server that this user may look into.
func settingsOf(flags []*kong.Flag, pid int) (s Settings, ok bool) {
	proc := fmt.Sprintf("/proc/%d/", pid)
	args := readList(proc + "cmdline")
	if len(args) < 2 || !strings.HasPrefix(filepath.Base(args[0]), "telpher") || !slices.Contains(args[1:min(3, len(args))], "serve") {
		return s, false
	}
	// Another container has files of its own at the same paths.
	mounts, _ := os.Readlink(proc + "ns/mnt")
	ownMounts, _ := os.Readlink("/proc/self/ns/mnt")
	folder, err := os.Readlink(proc + "cwd")
	if err != nil || mounts != ownMounts || !isOwn(proc) {
		return s, false
	}
	// After an upgrade, the path has the new program.
	program, _ := os.Readlink(proc + "exe")
	program = strings.TrimSuffix(program, " (deleted)")
	if _, err := os.Stat(program); err != nil {
		program, _ = os.Executable()
	}
	return readSettings(flags, program, folder, args[1:], readList(proc+"environ")), true
}

// readList returns nothing for a process that has ended.
func readList(path string) []string {
	text, _ := os.ReadFile(path)
	return strings.FieldsFunc(string(text), func(r rune) bool { return r == 0 })
}

func readSettings(flags []*kong.Flag, program, folder string, args, environment []string) Settings {
	s := Settings{program: program, typed: map[string][]string{}, variables: map[string]string{}}
	s.flags = slices.DeleteFunc(slices.Clone(flags), func(flag *kong.Flag) bool { return len(flag.Envs) == 0 })
	for _, variable := range environment {
		if name, value, _ := strings.Cut(variable, "="); value != "" || !strings.HasPrefix(name, "TELPHER_") {
			s.variables[name] = value
		}
	}
	for _, flag := range s.flags {
		name, values := flag.Envs[0], valuesOf(flag, args)
		if value, set := s.variables[name]; set && values == nil && flag.Tag.Has("path") {
			if values = []string{value}; name == dirVariable {
				values = userpath.SplitList(value)
			}
		}
		for i := 0; i < len(values) && flag.Tag.Has("path"); i++ {
			if values[i], _ = userpath.Expand(values[i]); !filepath.IsAbs(values[i]) { // The parser has checked it.
				values[i], _ = filepath.Abs(filepath.Join(folder, values[i]))
			}
		}
		if values != nil {
			s.typed[name] = values
			delete(s.variables, name)
		}
	}
	if sockets := s.typed[socketVariable]; sockets != nil {
		s.socket = filepath.Clean(sockets[0])
	}
	return s.without(socketVariable, replaceVariable)
}

func valuesOf(flag *kong.Flag, args []string) (values []string) {
	for i, arg := range args {
		switch name, value, joined := strings.Cut(arg, "="); {
		case name != "--"+flag.Name:
		case joined:
			values = append(values, value)
		case flag.IsBool():
			values = append(values, "true")
		case i+1 < len(args):
			values = append(values, args[i+1])
		}
	}
	return values
}

func (s Settings) without(names ...string) Settings {
	s.typed, s.variables = maps.Clone(s.typed), maps.Clone(s.variables)
	for _, name := range names {
		delete(s.typed, name)
		delete(s.variables, name)
	}
	return s
}

// withDirs leaves out what a server without directories would refuse, too.
func (s Settings) withDirs(dirs []string) Settings {
	if len(dirs) > 0 || s.typed[dirVariable] == nil {
		s = s.without(dirVariable)
		s.typed[dirVariable] = dirs
		return s
	}
	quotas := strings.Join(append(slices.Clone(s.typed[quotaVariable]), s.variables[quotaVariable]), ";")
	s = s.without(dirVariable, capacityVariable, quotaVariable)
	var left []string
	for quota := range strings.SplitSeq(quotas, ";") {
		if quota = strings.Trim(diskQuota.ReplaceAllString(quota, ""), ", "); quota != "" {
			left = append(left, quota)
		}
	}
	if left != nil {
		s.variables[quotaVariable] = strings.Join(left, ";")
	}
	return s
}

// given returns the settings in a form that can be compared.
func (s Settings) given() map[string]string {
	all := maps.Clone(s.variables)
	for name, values := range s.typed {
		if values = slices.Clone(values); name == dirVariable {
			values = resolved(values)
		}
		all[name] = strings.Join(values, ";")
	}
	hasBucket := all["TELPHER_S3"] != ""
	maps.DeleteFunc(all, func(name, value string) bool {
		return value == "" || !strings.HasPrefix(name, "TELPHER_") && (!hasBucket || !strings.HasPrefix(name, "AWS_"))
	})
	for _, flag := range s.flags {
		if bytes, err := humanize.ParseBytes(all[flag.Envs[0]]); err == nil && flag.PlaceHolder == "SIZE" {
			all[flag.Envs[0]] = strconv.FormatUint(bytes, 10)
		}
	}
	return all
}

// changes returns the names of the settings in which another server would differ from one with these.
func (s Settings) changes(other Settings) []string {
	mine, theirs := s.given(), other.given()
	all := maps.Clone(mine)
	maps.Copy(all, theirs)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(all)), func(name string) bool { return mine[name] == theirs[name] })
}

// unguarded returns the names of the safeguards among these that another server does not have.
func (s Settings) unguarded(other Settings) []string {
	mine, theirs := s.given(), other.given()
	return slices.DeleteFunc(slices.Clone(safeguards), func(name string) bool { return mine[name] == "" || mine[name] == theirs[name] })
}

// asFlags lists variables by the names of their flags.
func asFlags(names []string) string {
	return strings.ToLower(strings.NewReplacer("TELPHER_", "", "_", "-").Replace(strings.Join(names, ", ")))
}

// Limits are a time to live and quotas, as their variables have them.
type Limits struct{ TTL, Quotas string }

// over adds what only the other has, and keeps that one's program. The limits are what stricter makes of both's.
func (s Settings) over(other Settings, stricter func(newer, older Limits) Limits) Settings {
	merged, mine, theirs := s.without(), s.given(), other.given()
	merged.program = other.program
	for name := range theirs {
		if _, has := mine[name]; has {
			continue
		} else if values, typed := other.typed[name]; typed {
			merged.typed[name] = values
		} else {
			merged.variables[name] = other.variables[name]
		}
	}
	limits := stricter(Limits{mine[ttlVariable], mine[quotaVariable]}, Limits{theirs[ttlVariable], theirs[quotaVariable]})
	merged = merged.without(ttlVariable, quotaVariable)
	merged.variables[ttlVariable], merged.variables[quotaVariable] = limits.TTL, limits.Quotas
	return merged
}

func (s Settings) command(socket string) (args, environment []string) {
	args = []string{"serve", "--socket=" + asArgument(socket)}
	for _, flag := range s.flags {
		for _, value := range s.typed[flag.Envs[0]] {
			if flag.Tag.Has("path") {
				value = asArgument(value)
			}
			args = append(args, "--"+flag.Name+"="+value)
		}
	}
	for name, value := range s.variables {
		environment = append(environment, name+"="+value)
	}
	return args, environment
}

// asArgument leaves a path readable, unless it would be taken for something else.
func asArgument(path string) string {
	if read, err := userpath.ExpandDir(path); err != nil || read != path {
		return userpath.URL(path)
	}
	return path
}
