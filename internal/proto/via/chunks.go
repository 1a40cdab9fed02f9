package via

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/store/chunker"
)

// Bytes go to the far side in chunks, which it keeps by their hashes. For each batch of chunks the near side sends an
// offer, the far side answers with the positions of those that it lacks, and the near side sends these, compressed.

var chunkSizes = chunker.Sizes{Min: 32 << 10, Max: 512 << 10, Bits: 16}

// batchSize is the bytes at which a batch is full. Each batch costs a round trip, and each side holds one in memory.
const batchSize = 16 << 20

// A Hash names a chunk.
type Hash = [sha256.Size]byte

type offer struct {
	Hashes []Hash
	IsLast bool
}

var (
	compressor = sync.OnceValue(func() *zstd.Encoder {
		encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest)) // the options are valid
		return encoder
	})
	decompressor = sync.OnceValue(func() *zstd.Decoder {
		decoder, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(batchSize)) // the options are valid
		return decoder
	})
)

// SendChunks sends what write writes, and waits for the call's answer.
func SendChunks(ctx context.Context, c wire.Call, answer any, write func(io.Writer) error) error {
	w := &chunkWriter{ctx: ctx, call: c}
	err := write(w)
	if err == nil {
		w.endChunk()
		err = w.sendBatch(true)
	}
	if err != nil && !errors.Is(err, mux.ErrReset) { // a far side that stops early has left its reason in the stream
		return err
	}
	return c.Recv(ctx, answer)
}

type chunkWriter struct {
	ctx     context.Context
	call    wire.Call
	chunker chunker.Chunker
	// batch holds the chunks that are yet to be offered, which have size bytes in all.
	batch [][]byte
	size  int
}

func (w *chunkWriter) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		var complete bool
		if rest, complete = w.chunker.Take(rest, chunkSizes); complete {
			w.endChunk()
		}
		if w.size >= batchSize {
			if err := w.sendBatch(false); err != nil {
				return 0, err
			}
		}
	}
	return len(p), nil
}

func (w *chunkWriter) endChunk() {
	if len(w.chunker.Chunk) > 0 {
		w.batch = append(w.batch, bytes.Clone(w.chunker.Chunk))
		w.size += len(w.chunker.Chunk)
	}
	w.chunker.Reset()
}

func (w *chunkWriter) sendBatch(isLast bool) error {
	batch := w.batch
	w.batch, w.size = nil, 0
	offered := offer{IsLast: isLast}
	for _, chunk := range batch {
		offered.Hashes = append(offered.Hashes, sha256.Sum256(chunk))
	}
	if err := w.call.Send(w.ctx, offered); err != nil {
		return err
	}
	var missing []int
	if err := w.call.Recv(w.ctx, &missing); err != nil {
		return err
	}
	for _, n := range missing {
		if n < 0 || n >= len(batch) {
			return fmt.Errorf("%w: chunk %d of %d is wanted", mux.ErrProtocol, n, len(batch))
		}
		if err := w.call.Send(w.ctx, compressor().EncodeAll(batch[n], nil)); err != nil {
			return err
		}
	}
	return nil
}

// A ChunkStore keeps chunks for a later transfer. It may lose or damage any.
type ChunkStore interface {
	Get(Hash) []byte
	Put(Hash, []byte)
}

// ReceiveChunks returns a reader of what [SendChunks] sends.
func ReceiveChunks(ctx context.Context, c wire.Call, store ChunkStore) io.Reader {
	return &chunkReader{ctx: ctx, call: c, store: store}
}

type chunkReader struct {
	ctx   context.Context
	call  wire.Call
	store ChunkStore
	// unread is the rest of the latest batch.
	unread net.Buffers
	// err is what follows unread.
	err error
}

func (r *chunkReader) Read(p []byte) (int, error) {
	for len(r.unread) == 0 && r.err == nil {
		r.unread, r.err = r.receiveBatch()
	}
	if len(r.unread) == 0 {
		return 0, r.err
	}
	n, _ := r.unread.Read(p) // its only error is the end of the batch
	return n, nil
}

// receiveBatch returns the last batch together with [io.EOF].
func (r *chunkReader) receiveBatch() ([][]byte, error) {
	var offered offer
	if err := r.call.Recv(r.ctx, &offered); err != nil {
		return nil, err
	}
	chunks := map[Hash][]byte{}
	var missing []int
	for n, hash := range offered.Hashes {
		if _, isRepeated := chunks[hash]; isRepeated {
			continue
		}
		chunks[hash] = r.store.Get(hash)
		if sha256.Sum256(chunks[hash]) != hash {
			missing = append(missing, n)
		}
	}
	if err := r.call.Send(r.ctx, missing); err != nil {
		return nil, err
	}
	for _, n := range missing {
		hash := offered.Hashes[n]
		chunk, err := r.receiveChunk(hash)
		if err != nil {
			return nil, err
		}
		chunks[hash] = chunk
		r.store.Put(hash, chunk)
	}
	var batch [][]byte
	for _, hash := range offered.Hashes {
		batch = append(batch, chunks[hash])
	}
	if offered.IsLast {
		return batch, io.EOF
	}
	return batch, nil
}

func (r *chunkReader) receiveChunk(hash Hash) ([]byte, error) {
	var compressed []byte
	if err := r.call.Recv(r.ctx, &compressed); err != nil {
		return nil, err
	}
	chunk, err := decompressor().DecodeAll(compressed, nil)
	if err != nil || sha256.Sum256(chunk) != hash {
		return nil, fmt.Errorf("%w: a chunk does not match its hash", mux.ErrProtocol)
	}
	return chunk, nil
}
