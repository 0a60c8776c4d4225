package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/telpher-io/telpher/internal/testutil"
)

func TestGoldenCommandsPage(t *testing.T) {
	commands := newParser(new(commandLine)).Model.Leaves(true)
	// Other commands borrow the server's flags, so it comes first.
	serve := slices.IndexFunc(commands, func(command *kong.Node) bool { return command.Name == "serve" })
	commands = slices.Concat(commands[serve:serve+1], commands[:serve], commands[serve+1:])
	page := commandsPage{firstWith: map[string]string{}}
	page.WriteString("# Commands\n\nEach has `--help` and `--json`. [reports.md](reports.md) says how to write values and read reports.\n")
	for _, command := range commands {
		page.addCommand(command)
	}
	testutil.GoldenPage(t, "commands.md", page.String())
}

type commandsPage struct {
	strings.Builder
	// firstWith has the command under which an item stands in full.
	firstWith map[string]string
}

func (p *commandsPage) addCommand(command *kong.Node) {
	name := command.Path()
	fmt.Fprintf(p, "\n## %s\n\n%s\n\n", name, strings.TrimSpace(command.Help+" "+command.Detail))
	var lenders []string
	borrowed := map[string][]string{}
	add := func(short, full, help string) {
		item := fmt.Sprintf("- %s: %s\n", full, help)
		if lender, seen := p.firstWith[item]; !seen {
			p.firstWith[item] = name
			p.WriteString(item)
		} else if borrowed[lender] = append(borrowed[lender], short); len(borrowed[lender]) == 1 {
			lenders = append(lenders, lender)
		}
	}
	for _, argument := range command.Positional {
		spelling := "`" + strings.ToUpper(argument.Name) + "`"
		add(spelling, spelling, argument.Help)
	}
	for _, flag := range command.Flags {
		if spelling := "`" + flag.String() + "`"; !flag.Hidden {
			for _, variable := range flag.Envs {
				spelling += ", `" + variable + "`"
			}
			add("`--"+flag.Name+"`", spelling, flag.Help)
		}
	}
	for _, lender := range lenders {
		fmt.Fprintf(p, "- As for [%s](#%s): %s\n", lender, strings.ReplaceAll(lender, " ", "-"), strings.Join(borrowed[lender], ", "))
	}
}
