#include "collectives.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <stdexcept>

#include "driver.h"
#include "sockets.h"

namespace standin {
namespace {

using Buffer = std::vector<char>;

struct BFloat16 {
    uint16_t bits;
    BFloat16(float value) {
        uint32_t wide = std::bit_cast<uint32_t>(value);
        bits =
            value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to nearest, ties to even
    }
    operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// Every rank combines the parts in rank order, so all get the same bits.
template <typename Stored, typename Total = Stored>
void reduce(const std::vector<Buffer>& parts, const Signature& signature, void* output) {
    for (size_t i = 0; i < signature.count; i++) {
        auto element = [&](size_t rank) {
            return Total(reinterpret_cast<const Stored*>(parts[rank].data())[i]);
        };
        Total total = element(0);
        for (size_t rank = 1; rank < parts.size(); rank++) {
            switch (signature.reduction) {
                case ncclProd: total *= element(rank); break;
                case ncclMax: total = std::max(total, element(rank)); break;
                case ncclMin: total = std::min(total, element(rank)); break;
                default: total += element(rank);
            }
        }
        if (signature.reduction == ncclAvg) total /= Total(parts.size());
        static_cast<Stored*>(output)[i] = total;
    }
}

struct Type {
    const char* name;
    size_t bytes;
    Contents contents;
    decltype(&reduce<int>) reducer;
};

Type type_of(const Signature& signature) {
    switch (signature.type) {
        case ncclInt8: return {"int8", 1, Contents::other, reduce<int8_t>};
        case ncclUint8: return {"uint8", 1, Contents::other, reduce<uint8_t>};
        case ncclInt32: return {"int32", 4, Contents::integers, reduce<int32_t>};
        case ncclInt64: return {"int64", 8, Contents::integers, reduce<int64_t>};
        case ncclBfloat16: return {"bfloat16", 2, Contents::bfloat16, reduce<BFloat16, float>};
        case ncclFloat32: return {"float32", 4, Contents::other, reduce<float>};
        case ncclFloat64: return {"float64", 8, Contents::other, reduce<double>};
        default: throw std::runtime_error("the stand-in lacks NCCL's type " + std::to_string(signature.type));
    }
}

bool reduces(Kind kind) {
    return kind == Kind::all_reduce || kind == Kind::reduce || kind == Kind::reduce_scatter;
}

std::string describe(const Signature& signature) {
    static const char* const REDUCTIONS[] = {"sum", "product", "max", "min", "avg"};
    std::string text = std::string(name_of(signature.kind)) + "(" + std::to_string(signature.count) + " " +
                       type_of(signature).name;
    if (reduces(signature.kind)) text += std::string(", ") + REDUCTIONS[signature.reduction];
    if (signature.root >= 0) text += ", root " + std::to_string(signature.root);
    return text + ")";
}

// The bytes per rank that really travel.
size_t payload_bytes(const Call& call) {
    Type type = type_of(call.signature);
    size_t bytes = call.signature.count * type.bytes;
    bool split = call.signature.kind == Kind::all_gather || call.signature.kind == Kind::reduce_scatter;
    return exceeds_value_limit(type.contents, split ? bytes * call.communicator->size : bytes) ? 0 : bytes;
}

void check_match(const Call& call, int peer, const Signature& theirs) {
    Signature expected = call.signature;
    if (call.peer >= 0) expected.kind = expected.kind == Kind::send ? Kind::receive : Kind::send;
    if (theirs == expected) return;
    throw std::runtime_error("mismatched calls: rank " + std::to_string(call.communicator->rank) +
                             " called " + describe(call.signature) + ", but rank " + std::to_string(peer) +
                             " called " + describe(theirs));
}

// Both sides state their call before any data moves. This is also why a send waits for its receive.
Transfer handshake(const Call& call, int peer, int socket, Signature& theirs) {
    auto check = [&call, peer, &theirs] { check_match(call, peer, theirs); };
    return {socket,        peer, describe(call.signature), &call.signature, sizeof theirs, &theirs,
            sizeof theirs, check};
}

void run_collective(const Call& call) {
    auto& [kind, count, type, reduction, root] = call.signature;
    const ncclComm& communicator = *call.communicator;
    const int size = communicator.size, rank = communicator.rank;
    const size_t bytes = payload_bytes(call);
    auto contributes = [&](int member) {
        return call.signature.kind != Kind::broadcast || member == call.signature.root;
    };
    auto collects = [&](int member) {
        return call.signature.kind != Kind::reduce || member == call.signature.root;
    };

    std::vector<Signature> signatures(size);
    std::vector<Buffer> parts(size);
    std::vector<Transfer> handshakes, payloads;
    for (int peer = 0; peer < size; peer++) {
        const char* share =
            static_cast<const char*>(call.input) + (kind == Kind::reduce_scatter ? peer * bytes : 0);
        Buffer& part = parts[peer];
        if (contributes(peer) && collects(rank)) part.resize(bytes);
        if (peer == rank) {
            std::copy_n(share, part.size(), part.data());
            continue;
        }
        int socket = communicator.sockets[peer][COLLECTIVE_LANE];
        size_t outgoing = contributes(rank) && collects(peer) ? bytes : 0;
        handshakes.push_back(handshake(call, peer, socket, signatures[peer]));
        payloads.push_back(
            {socket, peer, handshakes.back().purpose, share, outgoing, part.data(), part.size()});
    }
    exchange(std::move(handshakes));
    exchange(std::move(payloads));

    if (!bytes || !collects(rank)) return;
    char* output = static_cast<char*>(call.output);
    if (reduces(kind)) return type_of(call.signature).reducer(parts, call.signature, output);
    for (const Buffer& part : parts) output = std::copy(part.begin(), part.end(), output);
}

void copy_to_self(const std::vector<const Call*>& sends, const std::vector<const Call*>& receives) {
    if (sends.size() != receives.size())
        throw std::runtime_error("a group has an unmatched call to its own rank");
    for (size_t i = 0; i < sends.size(); i++) {
        check_match(*sends[i], sends[i]->peer, receives[i]->signature);
        memmove(receives[i]->output, sends[i]->input, payload_bytes(*sends[i]));
    }
}

void run_point_to_point(const std::vector<Call>& calls) {
    std::deque<Signature> signatures;
    std::vector<Transfer> transfers;
    std::vector<const Call*> own_sends, own_receives;
    for (const Call& call : calls) {
        if (call.peer < 0) continue;
        const int rank = call.communicator->rank;
        const bool sends = call.signature.kind == Kind::send;
        if (call.peer == rank) {
            (sends ? own_sends : own_receives).push_back(&call);
            continue;
        }
        int socket = call.communicator->sockets.at(
            call.peer)[sends == (rank < call.peer) ? UPWARD_LANE : DOWNWARD_LANE];
        size_t bytes = payload_bytes(call);
        transfers.push_back(handshake(call, call.peer, socket, signatures.emplace_back()));
        transfers.push_back({socket, call.peer, describe(call.signature), call.input, sends ? bytes : 0,
                             call.output, sends ? 0 : bytes});
    }
    copy_to_self(own_sends, own_receives);
    exchange(std::move(transfers));
}

}  // namespace

const char* name_of(Kind kind) {
    static const char* const NAMES[] = {"ncclAllReduce", "ncclReduce", "ncclReduceScatter", "ncclAllGather",
                                        "ncclBroadcast", "ncclSend",   "ncclRecv"};
    return NAMES[int(kind)];
}

size_t element_bytes(ncclDataType_t type) { return type_of({.type = type}).bytes; }

void run_group(std::vector<Call> calls) {
    // Within a group, only the order per communicator has to be the same on all ranks.
    std::ranges::stable_sort(calls, {}, [](const Call& call) { return call.communicator->name; });
    for (const Call& call : calls) {
        if (call.communicator->closed) throw std::runtime_error("the communicator has failed or was closed");
        if (call.peer < 0) run_collective(call);
    }
    run_point_to_point(calls);
}

}  // namespace standin
