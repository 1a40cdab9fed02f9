package snapshot_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/snapshot"
)

func Example() {
	ctx, dir := context.Background(), orFatal(os.MkdirTemp("", "example"))
	defer os.RemoveAll(dir)
	store := orFatal(snapshot.Open(filepath.Join(dir, "store"), snapshot.Options{}))

	project := orFatal(os.MkdirTemp(dir, "project"))
	before := orFatal(store.Save(ctx, project, snapshot.SaveOptions{}))
	orFatal(os.Create(filepath.Join(project, "notes.txt"))).Close()
	after := orFatal(store.Save(ctx, project, snapshot.SaveOptions{}))

	for _, change := range orFatal(store.Diff(ctx, before, after)) {
		fmt.Println(change.Op, change.Path)
	}
	// Output: added notes.txt
}

func orFatal[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
