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
	if err := os.WriteFile(filepath.Join(project, "notes.txt"), []byte("hello"), 0o644); err != nil {
		log.Fatal(err)
	}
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
