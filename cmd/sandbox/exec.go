package main

import (
	"context"
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
)

// execFlags are the flags of `sandbox exec`.
type execFlags struct {
	commandFlags
	inBackground bool
	env          []string
	user, dir    string
}

// execCommand returns `sandbox exec`.
func execCommand() *cobra.Command {
	var f execFlags
	cmd := &cobra.Command{
		Use: "exec [flags] NAME [--] CMD [ARG...]", Short: "Run a command in a running sandbox", DisableFlagsInUseLine: true,
		Long:    "Run a command in a running sandbox, through the process that owns it. The exit status is as for run.",
		Example: "  sandbox exec -it dev -- bash",
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 1 && args[1] == "--" {
				args = slices.Delete(args, 1, 2)
			}
			if len(args) < 2 {
				return errors.New("no command; use `sandbox exec [flags] NAME -- CMD [ARG...]`")
			}
			return withConnection(cmd.Context(), args[0], func(conn *sandbox.Connection, signals *caughtSignals) error {
				return f.exec(cmd.Context(), conn, args[1:], signals)
			})
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.SetInterspersed(false)
	f.register(flags)
	flags.BoolVarP(&f.inBackground, "detach", "d", false, "leave the command running, and do not wait")
	flags.StringArrayVarP(&f.env, "env", "e", nil, "set `K=V`, or with K alone copy this shell's value")
	flags.StringVarP(&f.user, "user", "u", "", "run as `USER[:GROUP]`")
	flags.StringVarP(&f.dir, "workdir", "w", "", "run in `DIR`")
	cmd.MarkFlagsMutuallyExclusive("detach", "json")
	return cmd
}

func (f *execFlags) exec(ctx context.Context, conn *sandbox.Connection, args []string, signals *caughtSignals) error {
	cmd := sandbox.Cmd{Args: args, Env: map[string]string{}, User: f.user, Dir: f.dir}
	if err := addVariables(cmd.Env, f.env); err != nil {
		return err
	}
	if f.inBackground {
		f.apply(&cmd)
		cmd.OpenStdin = f.interactive
		_, err := conn.Start(ctx, cmd)
		return err
	}
	result, err := f.execute(ctx, conn, cmd, signals)
	return f.report(conn, result, err, signals.status())
}
