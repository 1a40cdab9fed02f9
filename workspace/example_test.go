package workspace_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/workspace"
)

// With a sandbox, use its MountWorkspace and Changes. Here a directory stands in for the guest.
func Example() {
	ctx, dir := context.Background(), orFatal(os.MkdirTemp("", "example"))
	defer os.RemoveAll(dir)
	store := orFatal(snapshot.Open(filepath.Join(dir, "store"), snapshot.Options{}))
	checkout, guest := orFatal(os.MkdirTemp(dir, "checkout")), filepath.Join(dir, "guest")
	check(os.WriteFile(filepath.Join(checkout, ".env"), []byte("KEY=dummy\n"), 0o600))

	ws := orFatal(workspace.Capture(ctx, store, checkout, workspace.Options{}))
	fmt.Println("left out:", ws.LeftOut()[0].Path)

	check(store.Extract(ctx, ws.Snapshot(), guest))
	check(os.WriteFile(filepath.Join(guest, "fix.txt"), []byte("fixed"), 0o644))
	changes := orFatal(ws.Changes(ctx, orFatal(store.Save(ctx, guest, snapshot.SaveOptions{})), workspace.Gate{}))

	check(changes.Apply(ctx, workspace.Review{}))
	fmt.Println(string(orFatal(os.ReadFile(filepath.Join(checkout, "fix.txt")))))
	// Output:
	// left out: .env
	// fixed
}

func orFatal[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
