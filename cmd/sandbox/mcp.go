package main

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/specfile"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/server/mcp"
	"github.com/sandbox/sandbox/tools"
)

// mcpFlags are the flags of `sandbox mcp`.
type mcpFlags struct {
	sandboxFlags
	maxOutput     specfile.Size
	maxTimeout    specfile.Duration
	keepSnapshots bool
	httpAddress   string
}

// mcpCommand returns `sandbox mcp`.
func mcpCommand() *cobra.Command {
	var f mcpFlags
	cmd := &cobra.Command{
		Use: "mcp", Short: "Give a model a sandbox, as an MCP server on standard I/O", Args: cobra.NoArgs,
		Long: "Serve one sandbox over the Model Context Protocol, until the input ends or a signal comes.\n" +
			"The flags decide all that the sandbox may do; the model can change none of it.",
		Example: "  sandbox mcp --workspace . --allow mirror.example --patch changes.patch",
		RunE:    func(cmd *cobra.Command, _ []string) error { return f.serve(cmd.Context()) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	f.register(flags)
	flags.Lookup("apply").Usage = "make those changes in the checkout, when the client leaves"
	flags.Var(textFlag{&f.maxOutput}, "max-output", "cut the text of a reply to `SIZE` (default 32KiB)")
	flags.Var(textFlag{&f.maxTimeout}, "max-timeout", "let no command or cell run for longer than `TIME` (default 10m)")
	flags.BoolVar(&f.keepSnapshots, "keep-snapshots", false, "leave the model's snapshots in the store at the end")
	flags.StringVar(&f.httpAddress, "http", "", "serve streamable HTTP on `ADDR:PORT`, on loopback, until a signal comes")
	return cmd
}

// serve creates or resumes the sandbox, serves it until the client leaves, and then delivers its changes.
func (f *mcpFlags) serve(ctx context.Context) (err error) {
	switch {
	case f.workspace.patch == "-" || f.workspace.commits == "-" || f.bundle == "-":
		return errors.New("standard output carries the protocol; give --patch, --commits and --audit-bundle a file")
	case f.maxOutput != 0 && (f.maxOutput < 1<<10 || f.maxOutput > 1<<20):
		return errors.New("--max-output: give a size from 1KiB to 1MiB")
	}
	spec, err := f.build()
	if err != nil {
		return err
	}
	spec.KeepFiles = true // for the model to go on with, if the sandbox dies
	// Signals stay caught to the end, since a client sends one soon after it leaves.
	serving, _ := catchSignals(ctx)
	denials := new(mcp.Denials)
	m, err := openManager(serving, f.providers, denials.Record)
	if err != nil {
		return f.workspace.failWithoutPatch(err)
	}
	defer func() {
		if closeErr := m.Close(); closeErr != nil {
			err = closeErr
		}
	}()
	transport := overStandardIO
	if f.httpAddress != "" {
		if transport, err = overHTTP(serving, f.httpAddress); err != nil {
			return f.workspace.failWithoutPatch(err)
		}
	}

	opts := mcp.Options{MaxOutput: int(f.maxOutput), MaxTimeout: time.Duration(f.maxTimeout), Denials: denials}
	if f.workspace.wantsChanges() {
		opts.OnChanges = f.workspace.writeInterimPatch
	}
	set, give := tools.Pending(spec.Dir, opts)
	server := &mcp.Server{Set: set}
	// The client is answered while the sandbox is prepared, since it may wait only a few seconds.
	serving, stopServing := context.WithCancel(serving)
	defer stopServing()
	served := make(chan error, 1)
	go func() { served <- transport(serving, server) }()
	sb, err := f.start(ctx, serving, m, spec)
	give(sb, err)
	if err != nil {
		return f.workspace.failWithoutPatch(err)
	}
	err = <-served
	if serving.Err() != nil { // a signal is a normal way to end
		err = nil
	}
	stopServing()
	server.Wait()
	giveUpOnStalledReaders()
	status := tellFailure(err)
	failure := f.finish(ctx, m, server.Sandbox(), status == 0, server.EarlierLogs()...)
	removalFailure := tellFailure(f.removeSnapshots(ctx, m, server))
	return cmp.Or(removalFailure, failure, status)
}

// start returns a sandbox that is ready for the model, unless serving ends first.
func (f *mcpFlags) start(ctx, serving context.Context, m *sandbox.Manager, spec sandbox.Spec) (sandbox.Sandbox, error) {
	sb, err := f.createOrResume(serving, m, spec)
	if err != nil {
		return nil, err
	}
	if err := f.prepare(serving, sb, spec); err != nil {
		endErr := f.end(ctx, m, sb)
		return nil, errors.Join(err, endErr)
	}
	return sb, nil
}

// prepare gives the sandbox its workspace and its gateway.
func (f *mcpFlags) prepare(ctx context.Context, sb sandbox.Sandbox, spec sandbox.Spec) error {
	if err := f.furnish(ctx, sb); err != nil {
		return err
	}
	if !sb.Info().Capabilities.Has(provider.Egress) {
		return nil
	}
	// Even an empty policy gets a gateway, which learns the names of the hosts that it denies.
	return sb.SetEgress(ctx, spec.Egress)
}

// removeSnapshots deletes the snapshots that the model has taken, unless --keep-snapshots is given.
func (f *mcpFlags) removeSnapshots(ctx context.Context, m *sandbox.Manager, server *mcp.Server) error {
	if f.keepSnapshots {
		return nil
	}
	store, err := m.Snapshots()
	if err != nil {
		return err
	}
	for _, id := range server.Snapshots() {
		if failure := store.Remove(ctx, id); !errors.Is(failure, sandbox.ErrNotFound) {
			err = errors.Join(err, failure)
		}
	}
	return err
}
