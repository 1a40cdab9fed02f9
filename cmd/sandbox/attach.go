package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
)

// The user of a terminal types these two keys to leave the command running, as in Docker.
const (
	controlP = 0x10
	controlQ = 0x11
)

// attachCommand returns `sandbox attach`.
func attachCommand() *cobra.Command {
	var id uint64
	var noStdin bool
	cmd := &cobra.Command{
		Use: "attach NAME", Short: "Join a running sandbox's command", Args: cobra.ExactArgs(1),
		Long: "Join a running sandbox's command, and exit with its status. Ctrl-C goes to the command.\n" +
			"On a terminal, Ctrl-P and then Ctrl-Q leaves it running.",
		RunE: func(cmd *cobra.Command, args []string) error {
			return withConnection(cmd.Context(), args[0], func(conn *sandbox.Connection, signals *caughtSignals) error {
				return attach(cmd.Context(), conn, id, !noStdin, signals)
			})
		},
	}
	cmd.Flags().BoolVar(&noStdin, "no-stdin", false, "do not pass standard input on")
	registerCommandChoice(cmd.Flags(), &id)
	return cmd
}

func attach(ctx context.Context, conn *sandbox.Connection, id uint64, withInput bool, signals *caughtSignals) error {
	chosen, err := chooseCommand(ctx, conn, id)
	if err != nil {
		return err
	}
	f := commandFlags{interactive: withInput, terminal: chosen.Terminal}
	signals.leavesOnHangUp = true // the command is not this terminal's
	result, err := f.follow(ctx, conn, signals, func(streams sandbox.AttachOptions) (*sandbox.Process, error) {
		input := streams.Stdin
		streams.Stdin, streams.Offset = nil, chosen.Offset
		p, err := conn.Attach(ctx, chosen.ID, streams)
		if err != nil {
			return nil, err
		}
		if chosen.Terminal && isTerminal(os.Stdout) {
			_ = p.Resize(ctx, terminalSize()) // the command may have exited
		}
		if input != nil {
			go passInput(ctx, input, p, chosen.Terminal)
		}
		return p, nil
	})
	if errors.Is(err, sandbox.ErrDetached) && !errors.Is(err, sandbox.ErrClosed) {
		return nil
	}
	return f.report(conn, result, err, signals.status())
}

// passInput copies input to p, and leaves p's input open at the end, for the next user. If hasKeys is set, it detaches
// from p at the keys for that.
func passInput(ctx context.Context, input io.Reader, p *sandbox.Process, hasKeys bool) {
	buf := make([]byte, 32<<10)
	var held []byte // a Ctrl-P that may start the keys
	for {
		n, err := input.Read(buf)
		data := slices.Concat(held, buf[:n])
		held = nil
		var isLeaving bool
		if hasKeys {
			data, _, isLeaving = bytes.Cut(data, []byte{controlP, controlQ})
			if before, endsInKey := bytes.CutSuffix(data, []byte{controlP}); endsInKey && !isLeaving && err == nil {
				data, held = before, []byte{controlP}
			}
		}
		_ = p.Input(ctx, data) // a command need not read its input
		if isLeaving {
			p.Detach()
		}
		if isLeaving || err != nil {
			return
		}
	}
}
