package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"strings"

	"golang.org/x/crypto/ssh"

	"github.com/gofrs/flock"
	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/sys/relay"
	sshserver "github.com/sandbox/sandbox/server/ssh"
)

// hostSuffix lets one entry in ssh's configuration stand for all sandboxes.
const hostSuffix = ".sandbox"

// sshCommand returns `sandbox ssh`.
func sshCommand() *cobra.Command {
	var opts sshserver.Options
	cmd := &cobra.Command{
		Use: "ssh NAME", Short: "Serve SSH for a running sandbox, as a ProxyCommand", Args: cobra.ExactArgs(1),
		Long: "Serve SSH for a running sandbox on standard input and output, for ssh, scp, rsync and editors.\n" +
			"The image needs no server. With this in ~/.ssh/config, `ssh dev.sandbox` reaches the sandbox dev:\n\n" +
			"  Host *.sandbox\n    ProxyCommand sandbox ssh %h\n    StrictHostKeyChecking accept-new",
		RunE: func(cmd *cobra.Command, args []string) error {
			if isTerminal(os.Stdin) {
				return fmt.Errorf("this is for ssh to run; use ssh -o ProxyCommand='sandbox ssh %%h' %s", args[0])
			}
			name := strings.TrimSuffix(args[0], hostSuffix)
			return withConnection(cmd.Context(), name, func(conn *sandbox.Connection, _ *caughtSignals) (err error) {
				if opts.HostKey, err = hostKey(); err != nil {
					return err
				}
				ctx, stop := signal.NotifyContext(cmd.Context(), stopSignals...)
				defer stop()
				return sshserver.Serve(ctx, conn, relay.Standard(), opts)
			})
		},
	}
	cmd.Flags().StringVarP(&opts.User, "user", "u", "", "act as `USER[:GROUP]`, and not as the sandbox's user")
	return cmd
}

// hostKey returns the key of all the state directory's sandboxes. It proves nothing, since no network lies between,
// but ssh wants it to stay the same.
func hostKey() (ssh.Signer, error) {
	dir, err := state.Default()
	if err != nil {
		return nil, err
	}
	path := filepath.Join(dir, "ssh-host-key")
	lock := flock.New(path + ".lock") // an editor opens several connections at once
	if err := lock.Lock(); err != nil {
		return nil, err
	}
	defer lock.Close()
	seed, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		seed = []byte(rand.Text())
		err = hostfs.WriteDurably(path, seed)
	}
	if err != nil {
		return nil, err
	}
	digest := sha256.Sum256(seed)
	return ssh.NewSignerFromKey(ed25519.NewKeyFromSeed(digest[:]))
}
